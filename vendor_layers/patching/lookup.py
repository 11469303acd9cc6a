"""Finds what a dotted name refers to, and says clearly when it refers to nothing."""

from __future__ import annotations

import difflib
import importlib
import importlib.util
import sys
from collections.abc import Collection
from types import ModuleType
from typing import Any

from vendor_layers.errors import PatchError

ABSENT: Any = object()


def is_module(value: object) -> bool:
    # isinstance() would read __class__, which wakes lazy proxies.
    return issubclass(type(value), ModuleType)


def namespace(module: object) -> dict[str, Any]:
    """A module's globals, read without waking a lazy module."""
    return object.__getattribute__(module, "__dict__")


def within(name: str, package: str) -> bool:
    return name == package or name.startswith(package + ".")


def locate(target: str, importing: Collection[str]) -> tuple[object, tuple[str, ...]] | None:
    """The target's module and the attributes that lead on from it, or None until it is imported.

    The packages around the module must have finished importing too. Until then they may still
    assign to the target, and a patch that imports them would find them half built.
    """
    if any(within(target, name) for name in importing):
        return None
    name, *rest = target.split(".")
    module = sys.modules.get(name)
    while module is not None and len(rest) > 1:
        name = f"{name}.{rest[0]}"
        value = namespace(module).get(rest[0], ABSENT) if is_module(module) else ABSENT
        child = sys.modules.get(name)
        if child is not None:
            # `from .Thing import Thing` hides a submodule behind a class of the same name.
            if value is not ABSENT and not is_module(value) and not hasattr(child, rest[1]):
                break
        elif value is ABSENT and _importable(module, name):
            return None
        else:
            child = getattr(module, rest[0], None)
            if not is_module(child):
                break
            name = namespace(child)["__name__"]
        module, rest = child, rest[1:]
    return None if module is None else (module, tuple(rest))


def _importable(parent: object, name: str) -> bool:
    return hasattr(parent, "__path__") and importlib.util.find_spec(name) is not None


def load(dotted: str) -> tuple[object, str]:
    """Imports as much as `dotted` needs. Returns the owner of its last part, and that part."""
    name, *middle, last = dotted.split(".")
    owner: object = importlib.import_module(name)
    for part in middle:
        name = f"{name}.{part}"
        if sys.modules.get(name) is not None or (is_module(owner) and _importable(owner, name)):
            owner = importlib.import_module(name)
        elif hasattr(owner, part):
            owner = getattr(owner, part)
        else:
            raise missing(dotted, owner, part)
    if not hasattr(owner, last):
        raise missing(dotted, owner, last)
    return owner, last


def missing(dotted: str, owner: object, name: str) -> PatchError:
    close = difflib.get_close_matches(name, dir(owner), 1)
    return PatchError(
        f"{dotted} does not exist in {_installed(dotted.partition('.')[0])}: "
        f"{getattr(owner, '__name__', type(owner).__name__)} has no {name!r}"
        + (f" (did you mean {close[0]!r}?)" if close else "")
        + ". Correct the name, or install the version that the table was written for"
    )


def _installed(package: str) -> str:
    from importlib import metadata  # slow to import, and needed only for this message

    version = getattr(sys.modules.get(package), "__version__", None)
    if version is None:
        distributions = metadata.packages_distributions().get(package, [])
        version = metadata.version(distributions[0]) if distributions else "(version unknown)"
    return f"{package} {version}"
