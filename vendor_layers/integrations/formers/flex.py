"""Paddle's flex checkpoints, on devices other than CUDA's.

Paddle's code moves tensors with `.cuda()`, and fills them by assigning to slices. A slice is a
view only with stride kernels, which Ascend's image turns off, and then nothing would be filled.
"""

from __future__ import annotations

import functools
import importlib.util
import math
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from vendor_layers.checkpoint.formats.dtypes import CODES, STORAGE
from vendor_layers.checkpoint.formats.safetensors import read_header
from vendor_layers.integrations.common import Function
from vendor_layers.mesh.records import record_of
from vendor_layers.paddle_internals.storage import shared_run
from vendor_layers.patching.wrappers import around

_STORAGE_BY_CODE = {CODES[name]: STORAGE[name] for name in CODES if "float8" not in name}
_STRIDES = "FLAGS_use_stride_kernel"


def has_resharder() -> bool:
    """Paddle 3.3 moved some of this code to modules of its own."""
    return importlib.util.find_spec("paddle.distributed.flex_checkpoint.dcp.resharder") is not None


def _has_views() -> bool:
    return bool(paddle.get_flags(_STRIDES)[_STRIDES])


class _PaddleWithWritableSlices:
    """`paddle` for that code: an assignment to a slice reaches the tensor that it was cut from."""

    def __getattr__(self, name: str) -> Any:
        return getattr(paddle, name)

    @staticmethod
    def slice(input: Tensor, axes: Any, starts: Any, ends: Any) -> Tensor:
        if not len(axes):  # of a scalar
            return input
        if input.ndim == 1 and starts[0] < ends[0] and not _has_views():
            part = shared_run(
                input, starts[0], ends[0]
            )  # an optimizer hands these out to be filled
        else:
            part = paddle.slice(input, axes, starts, ends)
        if part.shape == input.shape or not _has_views():
            bounds = {axis: slice(*pair) for axis, *pair in zip(axes, starts, ends, strict=True)}
            part.cut_from = input, tuple(bounds.get(n, slice(None)) for n in range(input.ndim))
        return part

    @staticmethod
    def assign(x: Tensor, output: Tensor | None = None) -> Tensor:
        if output is None or not hasattr(output, "cut_from"):
            return paddle.assign(x, output)
        whole, index = output.cut_from
        with paddle.no_grad():
            if output.shape == whole.shape:
                return paddle.assign(x, whole)
            whole[index] = x.to(whole.place)
        return output


def paddle_wrapper(module: Any) -> Any:
    return _PaddleWithWritableSlices()


@around
def whole_rows_wrapper(enclose: Function, shape: Any, flat_start: int, flat_end: int) -> Any:
    """Wraps the choice of the block that holds a rank's piece of a flattened tensor.

    A piece within one row would be its own block. Paddle then leaves it out when it fills the
    neighbour's block, and loads that block's zeros over it.
    """
    (rows, *_), *corners = enclose(shape, flat_start, flat_end)
    return [rows, *((0, size) for size in shape[1:])], *corners


@around
def load_file_wrapper(
    load_file: Function, filename: Any, device: Any = "cpu", **kwargs: Any
) -> Any:
    """The library reinterprets bytes with a stride kernel, on the current device."""
    if device != "cpu" or (paddle.get_device() == "cpu" and _has_views()):
        return load_file(filename, device, **kwargs)
    header, start = read_header(Path(filename))
    header.pop("__metadata__", None)
    if any(entry["dtype"] not in _STORAGE_BY_CODE for entry in header.values()):
        return load_file(filename, device, **kwargs)

    def read(dtype: str, shape: list[int], data_offsets: list[int]) -> Tensor:
        offset = start + data_offsets[0]
        flat = np.fromfile(filename, _STORAGE_BY_CODE[dtype], math.prod(shape), offset=offset)
        return Tensor(flat.reshape(shape), place=paddle.CPUPlace(), zero_copy=True)

    return {name: read(**entry) for name, entry in header.items()}


def _as_blocks(layer: Any, structured_name_prefix: str = "") -> dict[str, Any]:
    own = layer.state_dict(include_sublayers=False)
    axes = {name: s.shard.layout.axis for name in own for s in record_of(own[name]).real_splits}
    described = paddle.distributed.build_sharded_state_dict(own, axes, structured_name_prefix)
    for name, child in layer.named_children():
        described |= child.sharded_state_dict(f"{structured_name_prefix}{name}.")
    return described


def describe_as_blocks(layer: Any) -> None:
    """Have flex checkpoints lay this layer's shards end to end, as they do a fused weight's."""
    layer.sharded_state_dict = functools.partial(_as_blocks, layer)
