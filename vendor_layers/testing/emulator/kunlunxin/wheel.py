"""Makes Paddle's Python see an XPU build, so that it and the libraries take their XPU branches.

The plug-in calls `install` while `paddle.base` is being imported, before the rest of Paddle is.
Paddle's C++ still sees a plug-in whose type is "xpu".
"""

from __future__ import annotations

import enum
import sys
from typing import Any

from paddle.base import core, libpaddle

from vendor_layers.testing.emulator import chips, tables
from vendor_layers.testing.emulator.python_kernels import plugin

_TYPE = "xpu"
_CustomPlace, _Group = libpaddle.CustomPlace, libpaddle.ProcessGroupCustom
_VAR_TYPES = {"float16": "FP16", "bfloat16": "BF16", "float32": "FP32", "float64": "FP64"}


class XPUVersion(enum.IntEnum):
    XPU1 = 0
    XPU2 = 1
    XPU3 = 2


_TABLES = {XPUVersion.XPU2: "xpu2", XPUVersion.XPU3: "p800"}


class XPUPlace(_CustomPlace):  # type: ignore[misc, valid-type]
    def __init__(self, index: int) -> None:
        super().__init__(_TYPE, index)


class XPUStream(libpaddle.CustomDeviceStream):
    def __init__(self, device: Any = None) -> None:
        super().__init__(device if isinstance(device, _CustomPlace) else XPUPlace(_index(device)))


class XPUEvent(libpaddle.CustomDeviceEvent):
    def __init__(self) -> None:
        super().__init__(XPUPlace(_index()))


class ProcessGroupBKCL:
    @staticmethod
    def create(store: Any, rank: int, size: int, group_id: int) -> Any:
        return _Group.create(store, _TYPE, rank, size, group_id)

    @staticmethod
    def group_start() -> None:
        plugin().emulator_start_batch()

    @staticmethod
    def group_end() -> None:
        if failure := plugin().emulator_end_batch():
            raise RuntimeError(failure.decode())


def _index(given: int | None = None) -> int:
    """Of the current device, unless one is given."""
    from paddle.base.framework import _current_expected_place_

    if given is not None and given >= 0:
        return given
    place = _current_expected_place_()
    return place.get_device_id() if isinstance(place, _CustomPlace) else 0


def _version(index: int = 0) -> XPUVersion:
    return next(version for version, table in _TABLES.items() if table == chips.table_name())


def _operators(version: XPUVersion) -> dict[str, list[Any]]:
    return {
        name: [getattr(core.VarDesc.VarType, _VAR_TYPES.get(kind, kind.upper())) for kind in kinds]
        for name, kinds in tables.shipped(_TABLES[version])["kernels"].items()
    }


def _legacy_matmul_bias(x: Any, y: Any, bias: Any, *attributes: Any) -> Any:
    """Fleet's layers take `fuse_matmul_bias=True` only where Paddle has this operator."""
    given = dict(zip(attributes[::2], attributes[1::2], strict=True))
    options = given.get("trans_x", False), given.get("trans_y", False)
    return core.eager.ops.fused_gemm_epilogue(
        x, y, bias, *options, given.get("activation", "none")
    )[0]


def _names() -> dict[str, Any]:
    count = libpaddle.get_custom_device_count
    generator = libpaddle.default_custom_device_generator
    return {
        "is_compiled_with_xpu": lambda: True,
        "is_compiled_with_custom_device": lambda kind: False,
        "get_all_custom_device_type": list,
        "XPUVersion": XPUVersion,
        "XPUPlace": XPUPlace,
        "XPUPinnedPlace": libpaddle.CPUPlace,
        "XPUStream": XPUStream,
        "XPUEvent": XPUEvent,
        "ProcessGroupBKCL": ProcessGroupBKCL,
        "get_xpu_device_count": lambda: count(_TYPE),
        "get_xpu_current_device_id": _index,
        "get_xpu_device_version": _version,
        "get_xpu_device_op_list": _operators,
        "get_xpu_device_op_support_types": lambda name, chip: _operators(chip).get(name, []),
        "default_xpu_generator": lambda index: generator(XPUPlace(index)),
        "xpu_empty_cache": lambda: None,
        "_xpu_device_synchronize": lambda index: libpaddle._synchronize_custom_device(
            _TYPE, _index(index)
        ),
        "_xpu_get_current_stream": lambda index: libpaddle._get_current_custom_device_stream(
            _TYPE, _index(index)
        ),
    }


def install() -> None:
    modules = [module for name, module in sys.modules.items() if name.split(".")[0] == "paddle"]
    for name, value in _names().items():
        original = getattr(core, name, None)
        for module in modules:  # those that have imported it by name
            if original is not None and vars(module).get(name) is original:
                setattr(module, name, value)
        setattr(core, name, value)
    core.eager.ops.legacy.fused_gemm_epilogue = _legacy_matmul_bias
    place = libpaddle.Place
    place.is_xpu_place, place.is_custom_place = place.is_custom_place, lambda self: False
    place.xpu_device_id = place.custom_device_id
    _Group.name = lambda self: "BKCL"
    _Group._start_coalescing = lambda self: ProcessGroupBKCL.group_start()
    _Group._end_coalescing = lambda self, tasks=None: ProcessGroupBKCL.group_end()
    del _Group.get_comm_name
