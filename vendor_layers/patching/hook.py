"""Reports when a module of a watched package has finished importing."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from vendor_layers.patching.lookup import ABSENT, is_module, namespace


class ImportHook:
    """A finder that lets the others find the module, and wraps their loader for one import."""

    def __init__(self, on_import: Callable[[str], None]) -> None:
        self.importing: list[str] = []
        self._on_import = on_import
        self._packages: frozenset[str] = frozenset()
        self._finding: set[str] = set()

    def watch(self, packages: frozenset[str]) -> None:
        """Watches exactly these top-level packages. With none, leaves sys.meta_path."""
        self._packages = packages
        # A new list, because an import in progress may be iterating over the old one.
        others = [finder for finder in sys.meta_path if finder is not self]
        if packages or len(others) < len(sys.meta_path):
            sys.meta_path = [self, *others] if packages else others

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] not in self._packages or name in self._finding:
            return None
        self._finding.add(name)  # another hook of this kind would call back into this one
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._finding.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            loader: Any = _Loader(self, spec)
            spec.loader = loader
        return spec

    def execute(self, name: str, loader: Any, module: ModuleType) -> None:
        self.importing.append(name)
        try:
            loader.exec_module(module)
        finally:
            self.importing.remove(name)
        # Python binds a submodule to its package only after this returns, but a patch's module
        # may say `package.module.name` while it is imported from here.
        package, _, child = name.rpartition(".")
        parent = sys.modules.get(package)
        names = namespace(parent) if is_module(parent) and name in sys.modules else {}
        unbound = names.get(child, ABSENT) is ABSENT
        if unbound:
            names[child] = sys.modules.get(name)
        try:
            self._on_import(name)
        finally:
            if unbound:
                names.pop(child, None)


class _Loader:
    def __init__(self, hook: ImportHook, spec: ModuleSpec) -> None:
        self._hook = hook
        self._spec = spec
        self._loader = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        # The module sees only its real loader, whose type resource readers test.
        self._spec.loader = namespace(module)["__loader__"] = self._loader
        self._hook.execute(self._spec.name, self._loader, module)
