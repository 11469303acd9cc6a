"""The operators and dtypes that Ascend's plug-in registers: the shipped table, and its source."""

from __future__ import annotations

import functools
import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from vendor_layers.errors import UsageError

TABLE = Path(__file__).with_suffix(".json")
FOLDER = "backends/npu/kernels"
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_CONDITION = re.compile(r"^#\s*(?:if|el|endif).*", re.MULTILINE)  # every CANN's types count
_MACRO = re.compile(r"^#define\s+(\w+)\(([^)]*)\)((?:.*\\\n)*.*)", re.MULTILINE)
_REGISTRATION = re.compile(r"\bPD_REGISTER_PLUGIN_KERNEL\s*\(([^()]*)\)")
_HOST_INPUT = re.compile(r"InputAt\((\d+)\)\.SetBackend\(phi::Backend::(?:ALL_BACKEND|CPU)\)")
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


@functools.cache
def shipped() -> dict[str, Any]:
    return json.loads(TABLE.read_text(encoding="utf-8"))


def read_checkout(checkout: Path) -> dict[str, dict[str, Any]]:
    """From PaddleCustomDevice: each kernel's dtypes, and its inputs that may stay on the host."""
    host_inputs = {}
    kernels: defaultdict[str, set[str]] = defaultdict(set)
    for source in sorted((checkout / FOLDER).rglob("*.cc")):
        code = _COMMENT.sub("", source.read_text(encoding="utf-8"))
        code = _expanded(_CONDITION.sub("", code))
        _, *pieces = _REGISTRATION.split(code)
        for arguments, body in zip(pieces[::2], pieces[1::2], strict=True):
            name, _device, _layout, _function, *types = "".join(arguments.split()).split(",")
            spellings = {kind.rpartition("::")[2] for kind in types}
            if unknown := spellings - _DTYPES.keys():
                raise UsageError(f"{source} registers {sorted(unknown)}. Add them to {__name__}.")
            kernels[name] |= {_DTYPES[kind] for kind in spellings}
            if inputs := _HOST_INPUT.findall(body):
                host_inputs[name] = sorted(set(map(int, inputs)))
    if not kernels:
        raise UsageError(
            f"{checkout / FOLDER} registers no kernel. Name PaddleCustomDevice's root."
        )
    return {
        "kernels": {n: sorted(kinds) for n, kinds in kernels.items()},
        "host_inputs": host_inputs,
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


def as_text(table: dict[str, dict[str, Any]]) -> str:
    """JSON with a line for each kernel, so that its changes are easy to read."""

    def lines(part: dict[str, Any]) -> str:
        return ",\n".join(f"{json.dumps(key)}: {json.dumps(part[key])}" for key in sorted(part))

    parts = ",\n".join(f'"{title}": {{\n{lines(part)}\n}}' for title, part in table.items())
    return f"{{\n{parts}\n}}\n"
