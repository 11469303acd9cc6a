"""Which pipeline stage holds each part of the decoder, and the two ways through them.

The decoder is cut into chunks, which go round the stages. Without a pipeline there is one.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import paddle
from paddle import Tensor, nn

from vendor_layers import mpu
from vendor_layers.backend import Refusal
from vendor_layers.comm import Communicator
from vendor_layers.core.layout import even_sizes
from vendor_layers.errors import UsageError
from vendor_layers.mesh import records
from vendor_layers.mesh.axes import PIPELINE, current_mesh
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.paddle_internals.amp import without_autocast
from vendor_layers.paddle_internals.lazy import is_lazy
from vendor_layers.paddle_internals.pipeline import PipelineLayer
from vendor_layers.pipeline.schedules import why_unscheduled
from vendor_layers.resolver import resolve
from vendor_layers.tensors.dtypes import dtype_name
from vendor_layers.tensors.function import Function, Saved
from vendor_layers.tensors.placement import OPAQUE
from vendor_layers.training.automatic_sync import sync_of

Passed = tuple[Tensor, ...]
_TURNS = "fleet has no schedule for so many micro-batches, so the pipeline's stages take turns"


class Chunk(NamedTuple):
    """The first has the embedding too, and the last the head."""

    number: int
    layers: range
    is_first: bool
    is_last: bool


# Runs a chunk on what the one before has passed. The last chunk passes the one result.
Step = Callable[[Chunk, Passed], Passed]


def _cut(layers: int, count: int) -> list[Chunk]:
    if count > layers + 2:
        raise UsageError(
            f"A model of {layers} layers makes at most {layers + 2} pipeline stages, virtual ones "
            f"included, and not {count}."
        )
    if count <= layers:
        sizes = list(even_sizes(layers, count))
    else:  # the embedding and the head count as layers
        sizes = list(even_sizes(layers + 2, count))
        sizes[0], sizes[-1] = sizes[0] - 1, sizes[-1] - 1
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [Chunk(n, range(*span), n == 0, n == count - 1) for n, span in enumerate(bounds)]


class Stages:
    """This rank's chunks, when there is no other stage."""

    def __init__(self, layers: int) -> None:
        self.chunks = _cut(layers, 1)

    @staticmethod
    def on_this_mesh(layers: int) -> Stages:
        return (Stages if current_mesh().size(PIPELINE) == 1 else _PipelineStages)(layers)

    def tie(self, table: Tensor | None) -> None:
        """Every stage calls it, with its copy of an embedding that is also the head."""

    def run(self, model: nn.Layer, step: Step, shape: Sequence[int], dtype: Any) -> Tensor:
        """The result, of this shape and dtype, on every stage. Backward works from it."""
        return step(self.chunks[0], ())[0]

    def train(self, model: nn.Layer, steps: Sequence[Step], dtype: Any, scaler: Any) -> Tensor:
        """Forward and backward of each micro-batch. Returns the sum of their losses."""
        losses = []
        for index, step in enumerate(steps, 1):
            loss = self.run(model, step, [], dtype)
            with without_autocast(), _deferred(model) if index < len(steps) else nullcontext():
                (loss if scaler is None else scaler.scale(loss)).backward()
            losses.append(loss.detach())
        return sum(losses[1:], losses[0])


def _deferred(model: nn.Layer) -> Any:
    """A bucket that began after one micro-batch would have to be reduced again after the rest."""
    syncs = map(sync_of, filter(records.has_reducer, model.parameters()))
    return nullcontext() if (sync := next(filter(None, syncs), None)) is None else sync.deferred()


class _PipelineStages(Stages):
    def __init__(self, layers: int) -> None:
        self._peers = ParallelGroup(axis=PIPELINE)
        self._virtual = current_mesh().virtual_stages or 1
        self._all = _cut(layers, self._peers.degree * self._virtual)
        self.chunks = self._all[self._peers.rank :: self._peers.degree]
        self._is_tied = False
        self._schedules: dict[int, tuple[Any, list[_ChunkCall]]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_schedules": {}}

    @paddle.no_grad()
    def tie(self, table: Tensor | None) -> None:
        self._is_tied, ends = True, current_mesh().ends()
        if table is not None and ends is not None:
            records.mark_tied(table, ends.rank == 0, records.Tie("embed_tokens.weight", ends))
            if not is_lazy(table) and 0 not in table.shape:
                table.copy_(ParallelGroup(ends).comm.broadcast(table.detach()), False)

    def _prepare(self, model: nn.Layer) -> None:
        """At each call, since adapters may have been added."""
        parameters = model.parameters()
        for parameter in parameters:
            records.mark_staged(parameter)
        if self._is_tied and not any(map(records.has_reducer, parameters)):
            mpu.GradientReducer(model, broadcast=False)  # it sums the two copies' gradients

    def run(self, model: nn.Layer, step: Step, shape: Sequence[int], dtype: Any) -> Tensor:
        """The stages take turns, so only one works at a time."""
        comm, link = self._peers.comm, None
        before, after = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
        if paddle.is_grad_enabled():
            self._prepare(model)
            # A zero through which backward reaches this stage's chunks, the last one first.
            link = paddle.zeros([])
            link.stop_gradient = False
        for chunk in self.chunks:
            passed = step(chunk, () if chunk.is_first else _receive(comm, before, link))
            if not chunk.is_last:
                link = _StageOutput(comm, after)(link, *passed)
        result = passed[0] if chunk.is_last else paddle.zeros(shape, dtype)
        shared = comm.broadcast(result.detach(), comm.size - 1)
        result = result if chunk.is_last else shared
        return (
            result + link.astype(dtype) if link is not None and not link.stop_gradient else result
        )

    def train(self, model: nn.Layer, steps: Sequence[Step], dtype: Any, scaler: Any) -> Tensor:
        """On fleet's schedule, which keeps all the stages busy."""
        if reason := why_unscheduled(self._peers.degree, self._virtual, len(steps)):
            resolve().fallbacks.record("forward_backward", Refusal(_TURNS, reason))
            return super().train(model, steps, dtype, scaler)
        self._prepare(model)
        if (count := len(steps)) not in self._schedules:
            calls = [_ChunkCall(chunk) for chunk in self._all]
            staged = PipelineLayer(
                calls,
                self._peers.degree,
                loss_fn=lambda loss, _: loss * count,  # fleet takes the mean
                seg_method=f"layer:{_ChunkCall.__name__}",
                num_virtual_pipeline_stages=self._virtual,
            )
            self._schedules[count] = mpu.pipeline_schedule(staged, count), calls
        schedule, calls = self._schedules[count]
        for call in calls:
            call.steps = iter(steps)
        unused = [paddle.zeros([1])] * count  # the steps hold their own inputs
        with _deferred(model):
            return schedule.forward_backward_pipeline([unused, unused], scaler).reshape([])


class _ChunkCall(nn.Layer):
    """A chunk as a layer for fleet, which calls it for each micro-batch in turn."""

    def __init__(self, chunk: Chunk) -> None:
        super().__init__()
        self.chunk = chunk
        self.steps: Iterator[Step] = iter(())

    def __call__(self, passed: Any) -> Any:
        """Not `forward`, since hooks and recorders should see only the model's own layers."""
        passed = (passed,) if isinstance(passed, Tensor) else tuple(passed)
        passed = next(self.steps)(self.chunk, () if self.chunk.is_first else passed)
        return passed[0] if len(passed) == 1 else passed


class _StageOutput(Function):
    """Takes a link and the tensors to send, and gives a new link."""

    label, boundary = "A pipeline stage's output", OPAQUE

    def __init__(self, comm: Communicator, peer: int) -> None:
        self.comm, self.peer = comm, peer

    def forward(self, *inputs: Any) -> tuple[Tensor, Saved]:
        tensors = inputs[1:]
        described = zip(tensors, self.needs[1:], strict=True)
        self.note = [(list(x.shape), dtype_name(x.dtype), needs) for x, needs in described]
        self.comm.post_note(self.note, self.peer)
        for x in tensors:
            self.comm.send(x.detach(), self.peer)
        return paddle.zeros([]), ()

    def backward(self, saved: Any, *grads: Tensor) -> Sequence[Tensor | None]:
        found = [_arrival(self.comm, self.peer, *row[:2]) if row[2] else None for row in self.note]
        return paddle.zeros([]), *found


class _StageInput(Function):
    """Takes a link, and gives the tensors that have arrived, whose gradients it sends back."""

    label, boundary = "A pipeline stage's input", OPAQUE

    def __init__(self, comm: Communicator, peer: int, tensors: Sequence[Tensor]) -> None:
        self.comm, self.peer, self.tensors = comm, peer, tuple(tensors)

    def forward(self, *inputs: Tensor) -> tuple[Passed, Saved]:
        tensors, self.tensors = self.tensors, ()
        return tensors, ()

    def backward(self, saved: Any, *grads: Tensor) -> Sequence[Tensor]:
        for grad in grads:
            self.comm.send(grad.detach(), self.peer)
        return (paddle.zeros([]),)


def _arrival(comm: Communicator, peer: int, shape: Sequence[int], dtype: str) -> Tensor:
    return comm.receive(shape, getattr(paddle, dtype), peer)


def _receive(comm: Communicator, peer: int, link: Tensor | None) -> Passed:
    note = comm.read_note(peer)
    tensors = [_arrival(comm, peer, shape, dtype) for shape, dtype, _ in note]
    if places := [place for place, (_, _, needs) in enumerate(note) if needs]:
        linked = _StageInput(comm, peer, [tensors[place] for place in places])(link)
        for place, x in zip(
            places, [linked] if isinstance(linked, Tensor) else linked, strict=True
        ):
            tensors[place] = x
    return tuple(tensors)
