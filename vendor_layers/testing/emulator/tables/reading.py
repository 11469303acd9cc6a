"""Reads a chip's table from its vendor's source."""

from __future__ import annotations

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from vendor_layers.errors import UsageError
from vendor_layers.testing.emulator.tables import Table

_XPU_LISTS = {"p800": "xpu3_op_list.cc", "xpu2": "xpu2_op_list.cc"}
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_CONDITION = re.compile(r"^#\s*(?:if|el|endif).*", re.MULTILINE)  # every CANN's types count
_MACRO = re.compile(r"^#define\s+(\w+)\(([^)]*)\)((?:.*\\\n)*.*)", re.MULTILINE)
_REGISTRATION = re.compile(r"\bPD_REGISTER_PLUGIN_KERNEL\s*\(([^()]*)\)")
_HOST_INPUT = re.compile(r"InputAt\((\d+)\)\.SetBackend\(phi::Backend::(?:ALL_BACKEND|CPU)\)")
_FUNCTION = re.compile(r"^(?:inline |static )*void (\w+)\((.*?)^}", re.MULTILINE | re.DOTALL)
_THROW = re.compile(r"if \(LaunchAOTKernel\(\)\) {\s*THROW_AOT_UNIMPLEMENTED")
_CONVERSION = re.compile(r"(?:PDDataTypeTo\w+\(C_DataType|kEcclDtypeMap =).*?^}", re.M | re.DOTALL)
_LISTED = re.compile(r'{"(\w+)",\s*XPUKernelSet\({(.*?)}\)', re.DOTALL)
_FOR_FFT_BUILDS = re.compile(r"^#ifdef PADDLE_WITH_XPU_FFT.*?^#endif", re.MULTILINE | re.DOTALL)
_DTYPES = {
    "bool": "bool",
    "float": "float32",
    "double": "float64",
    "int": "int32",
    "complex<float>": "complex64",
    "complex<double>": "complex128",
    **{name: name for name in ("float16", "bfloat16", "complex64", "complex128")},
    **{f"{name}_t": name for name in ("uint8", "int8", "int16", "int32", "int64")},
}


def read_checkout(checkout: Path, name: str) -> Table:
    """From PaddleCustomDevice, or for an XPU from Paddle."""
    return _read_xpu(checkout, name) if name in _XPU_LISTS else _read_plugin(checkout, name)


def _code(source: Path) -> str:
    return _COMMENT.sub("", source.read_text(encoding="utf-8"))


def _named_dtypes(code: str) -> list[str]:
    return sorted({name.lower() for name in re.findall(r"DataType::(\w+)", code)})


def _read_plugin(checkout: Path, device: str) -> Table:
    """Each kernel's dtypes, its inputs that may stay on the host, and whether it only throws."""
    folder, host_inputs, throwing = f"backends/{device}/kernels", {}, {}
    kernels: defaultdict[str, set[str]] = defaultdict(set)
    for source in sorted((checkout / folder).rglob("*.cc")):
        code = _expanded(_CONDITION.sub("", _code(source)))
        _, *pieces = _REGISTRATION.split(code)
        unimplemented = _throwing_functions(code)
        for arguments, body in zip(pieces[::2], pieces[1::2], strict=True):
            name, _device, _layout, function, *types = "".join(arguments.split()).split(",")
            spellings = {kind.rpartition("::")[2] for kind in types}
            if unknown := spellings - _DTYPES.keys():
                raise UsageError(f"{source} registers {sorted(unknown)}. Add them to {__name__}.")
            kernels[name] |= {_DTYPES[kind] for kind in spellings}
            if inputs := _HOST_INPUT.findall(body):
                host_inputs[name] = sorted(set(map(int, inputs)))
            if function.rpartition("::")[2] in unimplemented:
                throwing[name] = source.name
    if not kernels:
        raise UsageError(
            f"{checkout / folder} registers no kernel. Name PaddleCustomDevice's root."
        )
    return {
        "source": {"folder": folder},
        "collectives": _read_collectives(checkout / f"backends/{device}/runtime/runtime.cc"),
        "kernels": {name: sorted(kinds) for name, kinds in kernels.items()},
        "host_inputs": host_inputs,
        "throwing": throwing,
    }


def _throwing_functions(code: str) -> set[str]:
    """Those that throw in Enflame's default mode, or that only hand on to one that does."""
    bodies: dict[str, str] = dict(_FUNCTION.findall(code))
    found: set[str] = set()
    for name, body in bodies.items():  # a function comes after those that it calls
        calls = set(re.findall(r"(\w+)(?:<[^<>]*>)?\(", body))
        if _THROW.search(body) or ("LaunchAOTKernel" not in calls and calls & found):
            found.add(name)
    return found


def _read_collectives(source: Path) -> dict[str, Any]:
    """The dtypes that the library takes, and the words for its other rules in `collectives.cc`."""
    code = _code(source)
    if not (conversion := _CONVERSION.search(code)):
        raise UsageError(f"{source} converts no dtypes. Add its function to {__name__}.")
    rules = {"names": "->xccl_get_comm_name = ", "narrow_all_reduce": "= CastRealDataType("}
    return {
        "dtypes": _named_dtypes(conversion[0]),
        "rules": [rule for rule, sign in rules.items() if sign in code],
    }


def _read_xpu(checkout: Path, chip: str) -> Table:
    """The chip's list has the operators' former names, which are kept."""
    file = f"paddle/phi/backends/xpu/{_XPU_LISTS[chip]}"
    kernels: dict[str, list[str]] = {}
    for name, types in _LISTED.findall(_FOR_FFT_BUILDS.sub("", _code(checkout / file))):
        kernels.setdefault(name, _named_dtypes(types))  # as a C++ map keeps the first
    header = _code(checkout / "paddle/phi/core/utils/data_type.h")
    conversion = re.search(r"ToBKCLDataType\(.*?^}", header, re.MULTILINE | re.DOTALL)
    if not kernels or not conversion:
        raise UsageError(f"{checkout} has no list for this chip. Name Paddle's root.")
    return {
        "source": {"file": file},
        # ProcessGroupBKCL puts every call on the compute stream.
        "collectives": {"dtypes": _named_dtypes(conversion[0]), "rules": ["one_stream"]},
        "kernels": kernels,
    }


def _expanded(code: str) -> str:
    """With the file's own macros that register kernels written out."""
    for macro in list(_MACRO.finditer(code)):
        if not _REGISTRATION.search(body := macro[3].replace("\\\n", " ")):
            continue
        code = code.replace(macro[0], "")
        for use in re.findall(rf"\b{macro[1]}\(([^()]*)\)", code):
            text = body
            for parameter, argument in zip(macro[2].split(","), use.split(","), strict=True):
                text = re.sub(rf"\b{parameter.strip()}\b", argument.strip(), text)
            code += text.replace("##", "")
    return code
