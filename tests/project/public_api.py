"""Describes the public API as plain data. At a release, run this to write its snapshot."""

import argparse
import dataclasses
import importlib
import inspect
import json
import re
from pathlib import Path

import vendor_layers as vl
from vendor_layers import cli

PACKAGE = Path(vl.__file__).parent
MODULES = ["", ".mpu", ".ops", ".patching", ".checkpoint", ".testing", ".backend", ".comm"]
MODULES += [".errors", ".lora", ".tensors", ".toolkit", ".testing.emulator", ".backends.table"]
MODULES += sorted(f".backends.{p.parent.name}" for p in PACKAGE.glob("backends/*/__init__.py"))
XPU_LAYERS = ["Linear", "ColumnParallelLinear", "RowParallelLinear"]
XPU_LAYERS += [
    f"{x}{side}SequenceParallelLinear" for x in ("", "XPU") for side in ("Column", "Row")
]
SPECIAL_METHODS = ("__init__", "__call__", "__enter__", "__exit__", "__str__")


def shown(value):
    """Without addresses, which differ from one process to the next."""
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else shown(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def is_ours(thing):
    return thing.__module__.startswith("vendor_layers")


def of_class(name, kind):
    yield from ((f"{name} is a {b.__name__}", None) for b in kind.__mro__[1:] if is_promised(b))
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        if not field.name.startswith("_"):
            yield f"{name}.{field.name}", None
    for member in {m for base in kind.__mro__ if is_ours(base) for m in vars(base)}:
        if not member.startswith("_") or member in SPECIAL_METHODS:
            value = getattr(kind, member)
            if inspect.isroutine(value):
                yield f"{name}.{member}", parameters(value)
            else:
                yield f"{name}.{member}", None if " at 0x" in repr(value) else repr(value)


def is_promised(base):
    return not is_ours(base) or base.__module__ in ("vendor_layers.errors", "vendor_layers.backend")


def names():
    for suffix in MODULES:
        module = importlib.import_module(f"vendor_layers{suffix}")
        classes = [name for name, value in vars(module).items() if isinstance(value, type)]
        for name in getattr(module, "__all__", classes):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if isinstance(value, type):
                yield path, None
                yield from of_class(path, value)
            else:
                yield path, parameters(value) if inspect.isroutine(value) else None
    for name in XPU_LAYERS:
        if hasattr(importlib.import_module("vendor_layers.backends.xpu"), name):
            yield f"vendor_layers.backends.xpu.{name}", None


def attributes():
    linear = [getattr(vl, name)(4, 4) for name in vl.__all__ if name.endswith("Linear")]
    instances = [*linear, vl.VocabParallelEmbedding(4, 4), vl.ParallelCrossEntropy()]
    instances += [vl.ops.RMSNorm(4), vl.ops.KeyValueCache(), vl.mpu.GradientReducer(linear[0])]
    for instance in [*instances, vl.explain()]:
        for name in dir(instance):
            # An attribute may become a property.
            if not name.startswith("_") and not callable(getattr(type(instance), name, None)):
                yield f"{type(instance).__name__}().{name}", None
    report = vl.explain().to_dict()
    yield from ((f"explain()[{key}]", None) for key in report)
    yield from ((f"explain()[operations][{key}]", None) for key in report["operations"])
    yield from (
        (f"explain()[layers][{k}]", v["implementation"]) for k, v in report["layers"].items()
    )


def flags(command="vendor-layers", parser=None):
    for action in (parser or cli._parser())._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from flags(f"{command} {name}", subparser)
        else:
            for flag in action.option_strings or [action.dest]:
                shape = action.nargs, action.default, action.required, action.choices
                yield f"{command} {flag}", repr(shape)


def variables():
    """Those that the source names in a string of their own, as it does to read one."""
    for path in {*PACKAGE.rglob("*"), *(PACKAGE / "backends").rglob("*")}:
        if path.suffix in (".py", ".cc"):
            found = re.findall(r'"((?:VENDOR_LAYERS|FLAGS_NPU)_\w+)"', path.read_text())
            yield from ((f"${name}", None) for name in found)


def describe():
    return dict(
        sorted({**dict(names()), **dict(attributes()), **dict([*flags(), *variables()])}.items())
    )


if __name__ == "__main__":
    lines = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in describe().items()]
    print("{\n" + ",\n".join(lines) + "\n}")
