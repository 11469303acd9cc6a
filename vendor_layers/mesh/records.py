"""What a parameter knows about its split, and its initialisation as a slice of one whole."""

from __future__ import annotations

import copy
import weakref
from typing import TYPE_CHECKING, Any

import paddle
from paddle import Tensor, nn
from paddle.base import initializer as global_initializers
from paddle.base.framework import EagerParamBase

from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.layout import Layout, Shard, whole_number
from vendor_layers.mesh.collectives import take_shard
from vendor_layers.mesh.team import Team

if TYPE_CHECKING:
    from paddle.distributed.communication.group import Group

_MEGATRON_DEFAULTS = {"tensor_model_parallel": False, "partition_dim": -1, "partition_stride": 1}


class _CopyWithMarks:
    """A parameter's own `__deepcopy__`. Paddle's drops the marks that its gradient depends on."""

    def __init__(self, parameter: Tensor) -> None:
        self._parameter = weakref.ref(parameter)

    def __call__(self, memo: dict[int, Any]) -> Tensor:
        original: Any = self._parameter()
        twin = type(original).__deepcopy__(original, memo)
        copy_tensor_model_parallel_attributes(twin, original)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def _keep_marks_in_copies(tensor: Tensor) -> None:
    if isinstance(tensor, EagerParamBase):
        tensor.__deepcopy__ = _CopyWithMarks(tensor)


def declare_shard(tensor: Tensor, shard: Shard, stride: int | None = None) -> None:
    """Record a split in our vocabulary, in Paddle's and in Megatron's."""
    axis = shard.layout.axis
    _keep_marks_in_copies(tensor)
    tensor.vendor_shard = shard
    tensor.is_distributed = shard.is_split
    if shard.is_split:
        tensor.split_axis = axis
        if not any(shard.layout.owns(shard.degree, shard.rank)):
            tensor.is_firstly_shared = False  # so that fleet's clipping counts a replica once
    tensor.tensor_model_parallel = axis is not None
    tensor.partition_dim = -1 if axis is None else axis
    tensor.partition_stride = stride or max(len(shard.layout.parts), 1)


def shard_of(tensor: Tensor, group: Group | None = None, usual_axis: int | None = None) -> Shard:
    """How `tensor` is split: as declared, or else evenly as Paddle's attributes say."""
    declared = getattr(tensor, "vendor_shard", None)
    if declared is not None and declared.shape == tuple(tensor.shape):
        return declared
    if not getattr(tensor, "is_distributed", False):
        return Shard(Layout(tuple(tensor.shape)))
    axis = getattr(tensor, "split_axis", usual_axis)
    if axis is None:
        raise UsageError(
            f"Parameter {tensor.name} is marked is_distributed but has no split_axis. Declare its "
            "split with mpu.set_tensor_model_parallel_attributes."
        )
    return _even_shard(tensor, axis, 1, Team(group))


def _even_shard(tensor: Tensor, axis: int, stride: int, team: Team) -> Shard:
    shape = list(tensor.shape)
    if not -len(shape) <= axis < len(shape) or shape[axis] % stride:
        raise UsageError(f"Shape {shape} has no axis {axis} that holds {stride} equal part(s).")
    shape[axis] *= team.degree
    parts = (shape[axis] // stride,) * stride
    return Shard(Layout(tuple(shape), axis % len(shape), parts), team.degree, team.rank)


def set_tensor_model_parallel_attributes(
    tensor: Tensor, is_parallel: bool, dim: int, stride: int, *, full_size: int | None = None
) -> None:
    """Declare that `tensor` is this rank's shard along `dim`, of `stride` equal fused parts.

    Shards are taken as equal unless `full_size` gives the whole length along `dim`.
    """
    stride = whole_number("stride", stride)
    if not is_parallel:
        declare_shard(tensor, Shard(Layout(tuple(tensor.shape))))
    elif full_size is None:
        declare_shard(tensor, _even_shard(tensor, dim, stride, Team()), stride)
    else:
        team, shape = Team(), list(tensor.shape)
        shape[dim] = full_size
        layout = Layout(tuple(shape), dim % len(shape), (full_size // stride,) * stride)
        shard = Shard(layout, team.degree, team.rank)
        if shard.shape != tuple(tensor.shape):
            raise UsageError(
                f"Rank {team.rank}'s shard of {shape} has shape {list(shard.shape)}, not "
                f"{list(tensor.shape)}. Earlier ranks take the remainder of an uneven split."
            )
        declare_shard(tensor, shard, stride)
    tensor.partition_dim, tensor.partition_stride = dim, stride
    tensor.split_by_user = True


def set_defaults_if_not_set_tensor_model_parallel_attributes(tensor: Tensor) -> None:
    """Give `tensor` Megatron's three attributes: from Paddle's if it is split, else replicated."""
    defaults = dict(_MEGATRON_DEFAULTS)
    if getattr(tensor, "is_distributed", False):
        defaults.update(tensor_model_parallel=True, partition_dim=getattr(tensor, "split_axis", -1))
    for name, value in defaults.items():
        if not hasattr(tensor, name):
            setattr(tensor, name, value)


def copy_tensor_model_parallel_attributes(
    destination_tensor: Tensor, source_tensor: Tensor
) -> None:
    names = ("vendor_shard", "is_distributed", "split_axis", "is_firstly_shared", "split_by_user")
    _keep_marks_in_copies(destination_tensor)
    if has_partial_gradient(source_tensor):
        destination_tensor.sequence_parallel = True
    for name in (*_MEGATRON_DEFAULTS, *names):
        if hasattr(source_tensor, name):
            setattr(destination_tensor, name, getattr(source_tensor, name))


def mark_partial_gradient(*parameters: Tensor | nn.Layer) -> None:
    """Say that each rank uses these replicated parameters on a different part of the data.

    `GradientReducer` then sums their gradients over the tensor group. That is right for a norm
    under sequence parallel, a per-head norm, and the unsplit factor of a LoRA adapter. This is
    Paddle's `sequence_parallel` mark. A layer stands for all its parameters.
    """
    for item in parameters:
        for parameter in item.parameters() if isinstance(item, nn.Layer) else [item]:
            if getattr(parameter, "is_distributed", False):
                raise UsageError(
                    f"{parameter.name} is split over the ranks, so its gradient is already "
                    "complete. Mark only replicated parameters."
                )
            parameter.sequence_parallel = True
            _keep_marks_in_copies(parameter)


def has_partial_gradient(parameter: Tensor) -> bool:
    # A reducer moves Paddle's mark to the second name, to keep Paddle's hooks from summing too.
    return getattr(parameter, "sequence_parallel", False) or getattr(
        parameter, "summed_by_reducer", False
    )


class _SliceOfWhole(nn.initializer.Initializer):
    """Draws the whole tensor and keeps a shard, so that one seed serves every degree."""

    def __init__(self, inner: Any, shard: Shard) -> None:
        super().__init__()
        self._inner = inner
        self._shard = shard

    def forward(self, parameter: Tensor, block: Any = None) -> None:
        layout = self._shard.layout
        with paddle.no_grad():
            whole = EagerParamBase(list(layout.shape), parameter.dtype)
            self._inner(whole, block)
            if tuple(whole.shape) == layout.shape:
                piece = take_shard(whole.detach(), self._shard, layout.axis or 0)
            elif tuple(whole.shape) == self._shard.shape:
                piece = whole  # values assigned for this rank alone, as Paddle's layers take them
            else:
                raise UsageError(
                    f"The initializer gives shape {list(whole.shape)}. Give the whole weight, "
                    f"{list(layout.shape)}, or this rank's shard, {list(self._shard.shape)}."
                )
        piece._share_underline_tensor_to(parameter)


def create_sharded_parameter(layer: nn.Layer, shard: Shard, attr: Any, is_bias: bool) -> Tensor:
    attr = copy.copy(paddle.ParamAttr._to_attr(attr))
    if not attr:
        raise UsageError("A parallel layer needs its weight: weight_attr cannot be False.")
    if shard.is_split and not isinstance(attr.initializer, nn.initializer.Constant):
        if not paddle.in_dynamic_mode():
            raise UnsupportedError("Build tensor-parallel layers in dynamic mode.")
        default = global_initializers._global_weight_initializer() or nn.initializer.XavierUniform()
        attr.initializer = _SliceOfWhole(attr.initializer or default, shard)
    parameter = layer.create_parameter(list(shard.shape), attr, layer._dtype, is_bias)
    declare_shard(parameter, shard)
    return parameter
