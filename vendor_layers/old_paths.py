"""Lets pickles find what has moved: they name each class and function by its module."""

from __future__ import annotations

import importlib
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each module of an earlier release, and the modules that hold its contents now.
MOVED = {
    "mpu.data": ("parallel.tensor.data",),
    "mpu.functional": ("parallel.tensor.functional",),
    "mpu.loss": ("parallel.tensor.loss",),
    "mpu.mappings": ("parallel.tensor.regions",),
    "mpu.parameters": ("mpu.marks",),
    "mpu.random": ("mesh.random",),
    "mpu.recompute": ("training.recompute",),
    "mpu.reducer": ("training.reducer",),
    "mpu.team": ("mesh.team",),
    "patching._conditions": ("patching.conditions",),
    "patching._engine": ("patching.engine",),
    "patching._plan": ("patching.planning",),
    "patching._rebinding": ("patching.rebinding",),
    "patching._table": ("patching.table",),
    "testing.launch": ("launch",),
}


class Finder:
    """An entry for `sys.meta_path`, which imports an old path as a view of the new ones."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        loader: Any = self
        return ModuleSpec(name, loader) if package == __package__ and inner in MOVED else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for home in reversed(MOVED[module.__name__.partition(".")[2]]):
            contents = vars(importlib.import_module(f"{__package__}.{home}"))
            vars(module).update({k: v for k, v in contents.items() if not k.startswith("__")})
