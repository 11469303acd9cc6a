"""Activation checkpointing: keep a function's inputs, and run it again in backward."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import paddle
from paddle import Tensor
from paddle.utils import flatten, map_structure, pack_sequence_as

from vendor_layers.core.layout import even_sizes, whole_number
from vendor_layers.core.precision import at_precision, current_precision
from vendor_layers.errors import UsageError
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.mesh.propagation import declared, placement_of, tensor_groups
from vendor_layers.mesh.random import RandomState
from vendor_layers.paddle_internals.amp import autocast_dtype, current_autocast
from vendor_layers.paddle_internals.autograd import before_gradient, context_patch, discarding_graph
from vendor_layers.paddle_internals.storage import shared_run
from vendor_layers.paddle_internals.tracing import untraced
from vendor_layers.parallel.tensor.data import split_tensor_into_1d_equal_chunks
from vendor_layers.patching.engine import install
from vendor_layers.tensors.dtypes import require_local
from vendor_layers.tensors.function import Function, Saved
from vendor_layers.tensors.placement import OPAQUE, UNKNOWN, Placement
from vendor_layers.tensors.views import as_matrix, view
from vendor_layers.training.recompute_grad import anchor, gradients_set_aside
from vendor_layers.training.recompute_state import LayerStates
from vendor_layers.training.recompute_trace import RecomputeTrace, inner_traces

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
        slot = shared_run(self.memory, start, stop)
        slot.copy_(chunk, False)
        return slot


_buffers: list[_Buffer] = []  # the one in use, if any


def init_checkpointed_activations_memory_buffer(
    numel: int | None = None, dtype: Any = "float32"
) -> None:
    """From now on `checkpoint` keeps only this rank's chunk of its first input.

    With `numel`, the chunks go into one block of that many values, which must then be reset
    after each backward. Without, each is allocated and freed on its own.
    """
    memory = None if numel is None else paddle.empty([whole_number("numel", numel)], dtype)
    _buffers[:] = [_Buffer(memory)]


def reset_checkpointed_activations_memory_buffer() -> None:
    """Make the whole block free again."""
    for buffer in _buffers:
        if buffer.memory is not None:
            buffer.used = 0
            buffer.resets += 1


def _is_replicated(x: Tensor, peers: ParallelGroup) -> bool:
    """Under sequence parallel it is not, and chunks of different tensors must not be joined."""
    fingerprint: list[float] = []
    if x.ndim and 0 not in x.shape:
        matrix = as_matrix(x.detach().astype("float32"))
        for sums in (matrix.sum(0), matrix.sum(1)):
            fingerprint.append(float((sums * paddle.arange(1, len(sums) + 1, 1, "float32")).sum()))
    if not fingerprint or not all(map(math.isfinite, fingerprint)):
        return all(peers.comm.gather_integers(0))
    marks = peers.comm.gather_integers(hash((*x.shape, *fingerprint)) | 1)
    return len(set(marks)) == 1


def _is_differentiable(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _hides_tensors(value: Any) -> bool:
    held = [getattr(value, f.name, None) for f in fields(value)] if is_dataclass(value) else []
    return any(map(_is_differentiable, flatten(held)))


def _refuse_side_exit(*grads: Tensor) -> None:
    raise UsageError(
        "The loss uses a tensor that left the function of mpu.checkpoint by another way than its "
        "result, such as an attribute, and so cannot have a right gradient. Return it."
    )


Placements = list[list[tuple[ParallelGroup, Placement]]]  # for each tensor, those that are known


def _placements(tensors: Sequence[Tensor]) -> Placements:
    groups = tensor_groups()
    found = ([(peers, placement_of(x, peers)) for peers in groups] for x in tensors)
    return [
        [(peers, placement) for peers, placement in own if placement is not UNKNOWN]
        for own in found
    ]


def _with_placements(tensors: Sequence[Tensor], placements: Placements) -> list[Tensor]:
    """The graphs inside and outside a checkpoint are apart, so each is told of the other."""
    found = list(tensors)
    for index, own in enumerate(placements):
        for peers, placement in own:
            found[index] = declared(found[index], peers, UNKNOWN, placement)
    return found


class _Recompute(Function):
    label = "mpu.checkpoint"
    remedy = "Call the function directly to use create_graph=True."
    boundary = OPAQUE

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
        self._autocast, self._precision = current_autocast(), current_precision()
        self._states, self._input_placements = LayerStates(), _placements(self.tensors)
        self._split: tuple[ParallelGroup, list[int], int] | None = None

    def _run(self, tensors: Sequence[Tensor]) -> Any:
        remaining = iter(tensors)
        leaves = [next(remaining) if leaf is _TENSOR else leaf for leaf in self._leaves]
        args, kwargs = pack_sequence_as(self._structure, leaves)
        return self._function(*args, **kwargs)

    def _as_leaves(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        leaves = [tensor.detach() for tensor in tensors]
        for leaf, needed in zip(leaves, self.needs[1:], strict=True):
            leaf.stop_gradient = not needed
        return leaves

    def _trace(self, leaves: Sequence[Tensor]) -> tuple[Any, list[Tensor], RecomputeTrace]:
        inner: list[RecomputeTrace] = []
        token = inner_traces.set(inner)
        try:
            with paddle.enable_grad():
                # Views, so that a change in place is ours to report, and because Paddle takes
                # each output of a backward call only once.
                views = [x if x.stop_gradient else view(x) for x in leaves]
                result = self._run(_with_placements(views, self._input_placements))
                outputs = [view(x) for x in flatten(result) if _is_differentiable(x)]
        finally:
            inner_traces.reset(token)
        return result, outputs, RecomputeTrace(leaves, outputs, inner)

    def forward(self, *inputs: Any) -> tuple[Any, Saved]:
        tensors = list(inputs[1:])
        versions = [tensor.inplace_version for tensor in tensors]
        # With a graph, as in backward. It is dropped, and its memory with it, on the way out.
        leaves = self._as_leaves(tensors)
        for leaf in (leaf for leaf in leaves if not leaf.stop_gradient):
            before_gradient(leaf, _refuse_side_exit)
        install("recomputed graphs", context_patch)
        with discarding_graph(_refuse_side_exit), self._states.recording(self._function):
            result, traced, self._first_trace = self._trace(leaves)
            self.output_placements = _placements(traced)
        if (enclosing := inner_traces.get()) is not None:
            enclosing.append(self._first_trace)
        self.result = map_structure(lambda x: x.detach() if isinstance(x, Tensor) else x, result)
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
        peers = ParallelGroup()
        if self._buffer and tensors and peers.degree > 1 and _is_replicated(tensors[0], peers):
            self._split = peers, list(tensors[0].shape), self._buffer.resets
            tensors[0] = self._buffer.keep(split_tensor_into_1d_equal_chunks(tensors[0].detach()))
        return tuple(outputs), tuple(tensors)

    def backward(self, saved: Any, *grads: Tensor) -> Sequence[Tensor | None]:
        tensors = list(saved)
        if self._split is not None and self._buffer is not None:
            peers, shape, resets = self._split
            if resets != self._buffer.resets:
                raise UsageError("The activation buffer was reset before backward. Reset it after.")
            sizes = even_sizes(math.prod(shape), peers.degree)
            tensors[0] = peers.comm.all_gather(tensors[0], sizes).reshape(shape)
        tensors = self._as_leaves(tensors)
        with self._random.replayed(), self._autocast(), at_precision(self._precision):
            with self._states.replaying(self._function):
                _, outputs, trace = self._trace(tensors)
            narrow = autocast_dtype() or getattr(paddle, self._precision)
        # The outputs' hook holds this object, unseen by the collector, and a model may hold them.
        del self._function, self._leaves, self._structure, self._states
        is_exact = outputs and outputs[0].place.is_cpu_place()
        self._first_trace.require_same(trace, 0.0 if is_exact else paddle.finfo(narrow).eps)
        live = [(x, grad) for x, grad in zip(outputs, grads, strict=True) if not x.stop_gradient]
        if live:
            # Leaves of one run only are the function's own temporaries.
            with gradients_set_aside(set(trace.leaves).intersection(self._first_trace.leaves)):
                paddle.autograd.backward(*map(list, zip(*live, strict=True)))
        return [paddle.zeros([1])] + [
            paddle.zeros_like(x) if x.grad is None and not x.stop_gradient else x.grad
            for x in tensors
        ]


@untraced
def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)`, keeping only its inputs for backward.

    It runs again there with the same random streams, `auto_cast` and `matmul_precision`, and
    backward raises if it then does anything else. Pass every tensor that needs a gradient as an
    argument, except parameters. A bool before the arguments is Megatron's
    `distribute_saved_activations`.
    """
    buffer = next(iter(_buffers), None)
    if args and isinstance(args[0], bool):
        buffer, args = (buffer or _Buffer(None)) if args[0] else None, args[1:]
    if not paddle.is_grad_enabled():
        return function(*args, **kwargs)
    call = _Recompute(function, (args, kwargs), buffer)
    tensors, call.tensors = call.tensors, []
    require_local("mpu.checkpoint", *[x for x in tensors if not x.is_dist()])
    outputs = call(anchor(), *tensors)
    outputs = [outputs] if isinstance(outputs, Tensor) else outputs
    outputs = iter(_with_placements(outputs, call.output_placements))
    result, call.result = call.result, None
    leaves = [next(outputs) if _is_differentiable(leaf) else leaf for leaf in flatten(result)]
    return pack_sequence_as(result, leaves)
