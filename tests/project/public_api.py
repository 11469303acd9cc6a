"""The package's public modules and names."""

import importlib
from pathlib import Path

import vendor_layers as vl

PACKAGE = Path(vl.__file__).parent
MODULES = ["", ".mpu", ".ops", ".patching", ".checkpoint", ".testing", ".backend", ".comm"]
MODULES += [".errors", ".lora", ".tensors", ".toolkit", ".testing.emulator", ".backends.table"]
MODULES += [".offload"]
MODULES += sorted(f".backends.{p.parent.name}" for p in PACKAGE.glob("backends/*/__init__.py"))


def names():
    """Each one's dotted path, with its value."""
    for suffix in MODULES:
        module = importlib.import_module(f"vendor_layers{suffix}")
        classes = [name for name, value in vars(module).items() if isinstance(value, type)]
        for name in getattr(module, "__all__", classes):
            yield f"{module.__name__}.{name}", getattr(module, name)
