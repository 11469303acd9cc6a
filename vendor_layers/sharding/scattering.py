"""Reduces gradients to the ranks that own them.

Outside backward, a parameter's gradient is this rank's portion of the average. So whatever clears,
scales or reads gradients needs no knowledge of us. During backward the portion is set aside, and
the gradient is a whole one of this rank's own, until that is reduced and added to the portion.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

import paddle
from paddle import Tensor

from vendor_layers.comm.base import Pending
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.mesh.portion import Portion
from vendor_layers.mesh.records import portion_of
from vendor_layers.paddle_internals import operators
from vendor_layers.paddle_internals.storage import shared_run
from vendor_layers.tensors.dtypes import cast
from vendor_layers.tensors.views import contiguous
from vendor_layers.training import gradients
from vendor_layers.training.gradient_hooks import GradientFixup, hooks_of

Member = tuple[Tensor, Portion]


def flattened(x: Tensor) -> Tensor:
    return operators.reshape(contiguous(x), [-1])


def buckets(parameters: Sequence[Tensor], limit: int) -> Iterator[list[Member]]:
    """Each has one group and dtype. A large parameter, or one in runs, needs no joining."""
    filling: dict[object, list[Member]] = {}
    for parameter in parameters:
        if (portion := portion_of(parameter)) is None or not portion.size:
            continue
        if portion.is_run or portion.size >= limit:
            yield [(parameter, portion)]
            continue
        key = portion.group, parameter.dtype, gradients.gradient_dtype(parameter)
        filling.setdefault(key, []).append((parameter, portion))
        if sum(portion.size for _, portion in filling[key]) >= limit:
            yield filling.pop(key)
    yield from filling.values()


class Scatterer:
    """`limit` is the number of elements at which a bucket is full."""

    def __init__(self, parameters: Sequence[Tensor], limit: int) -> None:
        self._parameters, self._limit = parameters, limit
        self._aside: dict[int, tuple[Tensor | None, list[GradientFixup]]] | None = None
        self._under_way: list[Callable[[], None]] = []

    def begin_backward(self) -> None:
        self._aside = {}
        for parameter in self._parameters:
            fixups = hooks_of(parameter).take_fixups()
            self._aside[id(parameter)] = gradients.take_gradient(parameter), fixups

    def end_backward(self) -> None:
        """What has not been reduced by now, as after an error, is lost."""
        try:
            self.wait()
        finally:
            aside, self._aside = self._aside or {}, None
            for parameter in self._parameters:
                portion, fixups = aside[id(parameter)]
                gradients.put_gradient(parameter, portion)
                hooks_of(parameter).add_fixups(fixups)

    def wait(self) -> None:
        while self._under_way:
            self._under_way.pop(0)()

    def reduce(self, parameters: Sequence[Tensor]) -> None:
        """On an accelerator it goes on in the background, until the next call or `wait`."""
        self.wait()
        for bucket in buckets(parameters, self._limit):
            bucket.sort(key=lambda member: member[1].owner or 0)
            peers = ParallelGroup(bucket[0][1].group)
            self._under_way.append(self._start(bucket, peers))
            if peers.comm.on_host:
                self.wait()

    def _own(self, parameter: Tensor, portion: Portion) -> Tensor:
        """This rank's whole gradient, flat and padded. It is taken from the parameter."""
        grad = None if self._aside is None else gradients.take_gradient(parameter)
        length, dtype = sum(portion.lengths), gradients.gradient_dtype(parameter)
        if grad is None:
            return paddle.zeros([length], dtype)
        if length == portion.size:
            return flattened(grad)
        return paddle.concat([flattened(grad), paddle.zeros([length - portion.size], dtype)])

    def _start(self, bucket: list[Member], peers: ParallelGroup) -> Callable[[], None]:
        parts = [gradients.computable(self._own(*member)) for member in bucket]
        joined = parts[0] if len(parts) == 1 else operators.concat(parts, 0)
        sizes = [sum(column) for column in zip(*(p.lengths for _, p in bucket), strict=True)]
        is_narrow = joined.element_size() < 4
        if is_narrow:  # before the sum, which might overflow
            joined = joined * (1 / peers.degree)
        pending = _start_sum(joined, sizes, peers)

        def finish() -> None:
            total = pending()
            if not is_narrow and sizes[peers.rank]:
                total.scale_(1 / peers.degree)
            starts = itertools.accumulate((portion.length for _, portion in bucket), initial=0)
            for (parameter, portion), start in zip(bucket, starts, strict=False):
                if portion.length:
                    part = shared_run(total, start, start + portion.length)
                    part = operators.reshape(part, gradients.gradient_shape(parameter))
                    self._add(parameter, cast(part, gradients.gradient_dtype(parameter)))

        return finish

    def _add(self, parameter: Tensor, part: Tensor) -> None:
        if self._aside is None:
            gradients.add_to_gradient(parameter, part, hooks_of(parameter).apply_fixups)
            return
        newer, (portion, fixups) = gradients.take_gradient(parameter), self._aside[id(parameter)]
        gradients.put_gradient(parameter, portion)
        gradients.add_to_gradient(parameter, part, lambda: [fix(parameter) for fix in fixups])
        self._aside[id(parameter)] = gradients.take_gradient(parameter), []
        gradients.put_gradient(parameter, newer)


def _start_sum(joined: Tensor, sizes: Sequence[int], peers: ParallelGroup) -> Pending:
    """This rank's share of the sum. A device's library would pad every share to the longest."""
    if peers.comm.on_host or max(sizes) * peers.degree < 2 * sum(sizes):
        return peers.comm.start_reduce_scatter(joined, sizes)
    pending = peers.comm.start_all_reduce(joined.clone())
    start, length = sum(sizes[: peers.rank]), sizes[peers.rank]

    def share() -> Tensor:
        total = pending()
        return (
            total if length in (0, sum(sizes)) else shared_run(total, start, start + length).clone()
        )

    return share
