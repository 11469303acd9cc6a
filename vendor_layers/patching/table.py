"""Turns a JSON file or a mapping into a checked `Table`. Imports nothing that it names."""

from __future__ import annotations

import difflib
import os
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from vendor_layers.errors import PatchError
from vendor_layers.patching import conditions, documents

Kind = Literal["replace", "wrap"]

_KINDS: dict[str, Kind] = {
    "replace": "replace",
    "replacement": "replace",
    "wrap": "wrap",
    "wrapper": "wrap",
    "decorator": "wrap",
}
_FIELDS = (
    "patch_import",
    "patch_name",
    "kind",
    "condition",
    "condition_import",
    "create",
    "copies",
    "comment",
)


@dataclass(frozen=True)
class Patch:
    """One entry of a table. Made by `load_table`.

    Attributes:
        target: The dotted name of what is patched.
        patch_import: The dotted name of the replacement or wrapper.
        kind: "replace" or "wrap".
        create: Whether the target may be absent.
        copies: The packages whose copies of the target are rebound too. None means all.
    """

    target: str
    patch_import: str
    kind: Kind
    create: bool
    copies: tuple[str, ...] | None
    _conditions: tuple[conditions.Condition, ...] = field(repr=False)
    _functions: Mapping[str, str] = field(repr=False, hash=False)
    _object: Callable[..., Any] | None = field(repr=False, hash=False)
    _place: str = field(repr=False, compare=False)


@dataclass(frozen=True)
class Table:
    """Patches in the order in which they were written. Made by `load_table`."""

    patches: tuple[Patch, ...]


Source = Table | Mapping[str, Any] | str | os.PathLike[str]


def load_table(source: Source) -> Table:
    """Reads and checks a table, from the path of a JSON file or from a mapping."""
    if isinstance(source, Table):
        return source
    if isinstance(source, Mapping):
        return _table(source, "Patch table")
    if not isinstance(source, str | os.PathLike):
        raise PatchError(
            f"{reprlib.repr(source)} is not a patch table. Give a path, a mapping or a Table."
        )
    return _table(documents.read(Path(source)), os.fspath(source))


def _table(document: object, origin: str) -> Table:
    if not isinstance(document, Mapping):
        raise PatchError(
            f"{origin}: a table is an object that maps each target to a list of patches, "
            f"not {reprlib.repr(document)}."
        )
    patches = []
    targets = set()
    for key, entries in document.items():
        try:
            target = _dotted("a target", _unquoted(key))
            if target in targets:
                raise PatchError(f"duplicate key {target}. Merge the two lists.")
            if not isinstance(entries, list | tuple):
                raise PatchError(f"{target} needs a list of patches. Put them in [ and ].")
        except PatchError as error:
            raise PatchError(f"{origin}: {error}") from None
        targets.add(target)
        for index, entry in enumerate(entries):
            where = f"{origin}, patch {index + 1} of {target}"
            try:
                patches.append(_patch(target, entry, where))
            except PatchError as error:
                raise PatchError(f"{where}: {error}") from None
    return Table(tuple(patches))


def _patch(target: str, entry: object, place: str) -> Patch:
    if not isinstance(entry, Mapping):
        raise PatchError(f"a patch is an object with a patch_import, not {reprlib.repr(entry)}.")
    for name in entry:
        if name not in _FIELDS:
            close = difflib.get_close_matches(str(name)[:100].lower(), _FIELDS, 1)
            advice = f"Did you mean {close[0]}?" if close else f"Use {', '.join(_FIELDS)}."
            raise PatchError(f"unknown field {reprlib.repr(name)}. {advice}")
    fields = {name: value for name, value in entry.items() if value is not None}
    if "patch_import" not in fields:
        raise PatchError("patch_import is missing. Give the dotted name of the patch.")
    given = fields["patch_import"]
    if callable(given):
        named = given if hasattr(given, "__qualname__") else type(given)
        patch_import = f"{getattr(named, '__module__', None)}.{named.__qualname__}"
    else:
        patch_import = _dotted("patch_import", given)
    kind = _kind(fields.get("kind"), fields.get("patch_name") or patch_import)
    create = fields.get("create", False)
    if not isinstance(create, bool):
        raise PatchError(f"create must be true or false, not {reprlib.repr(create)}.")
    if create and kind == "wrap":
        raise PatchError('a wrapper cannot create its target. Drop create, or set "kind".')
    functions = _functions(fields)
    parsed = [conditions.parse(text, functions) for text in _strings(fields, "condition")]
    return Patch(
        target,
        patch_import,
        kind,
        create,
        _copies(fields),
        tuple(parsed),
        functions,
        given if callable(given) else None,
        place,
    )


def _kind(kind: object, name: object) -> Kind:
    if not isinstance(name, str):
        raise PatchError(f"patch_name must be a string, not {reprlib.repr(name)}.")
    if kind is None:
        return "wrap" if name.strip().endswith(("wrapper", "decorator")) else "replace"
    if not isinstance(kind, str) or kind.strip().lower() not in _KINDS:
        raise PatchError(f'kind must be "replace" or "wrap", not {reprlib.repr(kind)}.')
    return _KINDS[kind.strip().lower()]


def _functions(fields: Mapping[str, object]) -> dict[str, str]:
    functions: dict[str, str] = {}
    for text in _strings(fields, "condition_import"):
        dotted = _dotted("condition_import", text)
        name = dotted.rpartition(".")[2]
        if functions.setdefault(name, dotted) != dotted:
            raise PatchError(f"condition_import has two functions called {name}. Keep one.")
    return functions


def _copies(fields: Mapping[str, object]) -> tuple[str, ...] | None:
    value = fields.get("copies", True)
    if isinstance(value, bool):
        return None if value else ()
    # A lone string is refused: "false" would read as the name of a package.
    if not isinstance(value, list | tuple):
        raise PatchError(
            f"copies must be true, false or a list of packages, not {reprlib.repr(value)}."
        )
    return tuple(_dotted("an entry of copies", name, minimum=1) for name in value)


def _strings(fields: Mapping[str, object], name: str) -> list[str]:
    value = fields.get(name, [])
    if isinstance(value, str):
        return [value]
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return list(value)
    raise PatchError(f"{name} must be a list of strings, not {reprlib.repr(value)}.")


def _unquoted(key: object) -> object:
    if isinstance(key, str) and (text := key.strip()) and text[0] == text[-1] in "'\"":
        return text[1:-1]
    return key


def _dotted(what: str, value: object, minimum: int = 2) -> str:
    if isinstance(value, str):
        parts = value.strip().split(".")
        if len(parts) >= minimum and all(part.isidentifier() for part in parts):
            return value.strip()
    raise PatchError(
        f"{what} must be a dotted name such as package.module.name, not {value!r:.200}."
    )
