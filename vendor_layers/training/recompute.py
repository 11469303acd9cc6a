"""Activation checkpointing: keep a function's inputs, and run it again in backward."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import paddle
from paddle import Tensor
from paddle.base import core
from paddle.utils import flatten, pack_sequence_as

from vendor_layers.errors import UsageError
from vendor_layers.layout import even_sizes, whole_number
from vendor_layers.mesh.collectives import view
from vendor_layers.mesh.random import RandomState
from vendor_layers.mesh.team import Team
from vendor_layers.paddle_internals.tracing import untraced
from vendor_layers.parallel.tensor.data import split_tensor_into_1d_equal_chunks
from vendor_layers.parallel.tensor.linear import as_matrix
from vendor_layers.precision import current_precision, matmul_precision
from vendor_layers.tensors.function import Function, Saved

_TENSOR = object()  # stands for a tensor among a call's arguments


@dataclass
class _Buffer:
    memory: Tensor | None
    used: int = 0
    resets: int = 0

    def keep(self, chunk: Tensor) -> Tensor:
        if self.memory is None or chunk.shape[0] == 0:
            return chunk.clone()
        start, stop = self.used, self.used + chunk.shape[0]
        if stop > self.memory.shape[0] or chunk.dtype != self.memory.dtype:
            raise UsageError(
                f"The activation buffer holds {self.memory.shape[0]} values of "
                f"{self.memory.dtype}, and needs {stop} of {chunk.dtype}. Make it fit, and call "
                "mpu.reset_checkpointed_activations_memory_buffer() after each backward."
            )
        self.used = stop
        slot = self.memory._slice(start, stop)
        slot.copy_(chunk, False)
        return slot


_buffer: _Buffer | None = None


def init_checkpointed_activations_memory_buffer(
    numel: int | None = None, dtype: Any = "float32"
) -> None:
    """From now on `checkpoint` keeps only this rank's chunk of its first input.

    With `numel`, the chunks go into one block of that many values, which must then be reset
    after each backward. Without, each is allocated and freed on its own.
    """
    global _buffer
    memory = None if numel is None else paddle.empty([whole_number("numel", numel)], dtype)
    _buffer = _Buffer(memory)


def reset_checkpointed_activations_memory_buffer() -> None:
    """Make the whole block free again."""
    if _buffer is not None and _buffer.memory is not None:
        _buffer.used = 0
        _buffer.resets += 1


def _is_replicated(x: Tensor, team: Team) -> bool:
    """Under sequence parallel it is not, and chunks of different tensors must not be joined."""
    fingerprint: list[float] = []
    if x.ndim and 0 not in x.shape:
        matrix = as_matrix(x.detach().astype("float32"))
        for sums in (matrix.sum(0), matrix.sum(1)):
            fingerprint.append(float((sums * paddle.arange(1, len(sums) + 1, 1, "float32")).sum()))
    if not fingerprint or not all(map(math.isfinite, fingerprint)):
        return all(team.comm.gather_integers(0))
    marks = team.comm.gather_integers(hash((*x.shape, *fingerprint)) | 1)
    return len(set(marks)) == 1


def _current_autocast() -> Callable[[], AbstractContextManager[Any]]:
    amp = core._get_amp_attrs()
    if amp._amp_level == core.AmpLevel.O0:
        return nullcontext
    level, dtype, promote = amp._amp_level.name, amp._amp_dtype, amp._use_promote
    white, black = core._get_amp_op_list()
    return lambda: paddle.amp.auto_cast(True, white, black, level, dtype, promote)


def _is_differentiable(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _hides_tensors(value: Any) -> bool:
    held = [getattr(value, f.name, None) for f in fields(value)] if is_dataclass(value) else []
    return any(map(_is_differentiable, flatten(held)))


class _Recompute(Function):
    label = "mpu.checkpoint"
    remedy = "Call the function directly to use create_graph=True."

    def __init__(
        self, function: Callable[..., Any], arguments: Any, buffer: _Buffer | None
    ) -> None:
        self._function = function
        self._buffer = buffer
        leaves = flatten(arguments)
        self.tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        # Keeping the tensors here as well would keep their memory.
        self._leaves = [_TENSOR if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self._structure = pack_sequence_as(arguments, self._leaves)
        self._random = RandomState.with_rank_stream()
        self._autocast, self._precision = _current_autocast(), current_precision()
        self._split: tuple[Team, list[int], int] | None = None

    def _run(self, tensors: Sequence[Tensor]) -> Any:
        remaining = iter(tensors)
        leaves = [next(remaining) if leaf is _TENSOR else leaf for leaf in self._leaves]
        args, kwargs = pack_sequence_as(self._structure, leaves)
        return self._function(*args, **kwargs)

    def forward(self, *inputs: Any) -> tuple[Any, Saved]:
        tensors = list(inputs[1:])
        versions = [tensor.inplace_version for tensor in tensors]
        self.result = self._run(tensors)
        if versions != [tensor.inplace_version for tensor in tensors]:
            raise UsageError("A checkpointed function changed its input in place. Change a clone.")
        if any(map(_hides_tensors, flatten(self.result))):
            raise UsageError(
                "A checkpointed function returned a dataclass, whose tensors would get no "
                "gradient. Return them in a tuple, list or dict."
            )
        outputs = [view(leaf) for leaf in flatten(self.result) if _is_differentiable(leaf)]
        if not outputs:
            raise UsageError("mpu.checkpoint needs a function that returns a floating tensor.")
        team = Team()
        if self._buffer and tensors and team.degree > 1 and _is_replicated(tensors[0], team):
            self._split = team, list(tensors[0].shape), self._buffer.resets
            tensors[0] = self._buffer.keep(split_tensor_into_1d_equal_chunks(tensors[0].detach()))
        return tuple(outputs), tuple(tensors)

    def backward(self, saved: Any, *grads: Tensor) -> Sequence[Tensor | None]:
        tensors = [tensor.detach() for tensor in saved]
        if self._split is not None and self._buffer is not None:
            team, shape, resets = self._split
            if resets != self._buffer.resets:
                raise UsageError("The activation buffer was reset before backward. Reset it after.")
            sizes = even_sizes(math.prod(shape), team.degree)
            tensors[0] = team.comm.all_gather(tensors[0], sizes).reshape(shape)
        for tensor, needed in zip(tensors, self.needs[1:], strict=True):
            tensor.stop_gradient = not needed
        with (
            self._random.replayed(),
            paddle.enable_grad(),
            self._autocast(),
            matmul_precision(self._precision),
        ):
            # Views, because Paddle takes each output of a backward call only once.
            outputs = [view(x) for x in flatten(self._run(tensors)) if _is_differentiable(x)]
        live = [(x, grad) for x, grad in zip(outputs, grads, strict=True) if not x.stop_gradient]
        if live:
            paddle.autograd.backward(*map(list, zip(*live, strict=True)))
        return [paddle.zeros([1])] + [
            paddle.zeros_like(x) if x.grad is None and not x.stop_gradient else x.grad
            for x in tensors
        ]


@untraced
def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)`, keeping only its inputs for backward.

    It runs again there with the same random streams, `auto_cast` and `matmul_precision`. Pass
    every tensor that needs a gradient as an argument, except parameters. A bool before the
    arguments is Megatron's `distribute_saved_activations`.
    """
    buffer = _buffer
    if args and isinstance(args[0], bool):
        buffer, args = (buffer or _Buffer(None)) if args[0] else None, args[1:]
    if not paddle.is_grad_enabled():
        return function(*args, **kwargs)
    call = _Recompute(function, (args, kwargs), buffer)
    tensors, call.tensors = call.tensors, []
    # Without one input that wants a gradient, the function's parameters would silently get none.
    anchor = paddle.zeros([1])
    anchor.stop_gradient = False
    outputs = call(anchor, *tensors)
    outputs = iter([outputs] if isinstance(outputs, Tensor) else outputs)
    result, call.result = call.result, None
    leaves = [next(outputs) if _is_differentiable(leaf) else leaf for leaf in flatten(result)]
    return pack_sequence_as(result, leaves)
