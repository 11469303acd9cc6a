"""What one call of a layer has saved for backward, and its way to the host and back.

What moves is blocks of memory, and not tensors, so that all the views of one block make one copy.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from vendor_layers.errors import UsageError
from vendor_layers.offload.transfers import Transfer
from vendor_layers.paddle_internals import operators, storage
from vendor_layers.paddle_internals.offloading import alias_in_graph

_LEAST_BYTES = 1 << 12
# A view comes back at its offset, in a block of its own. One far into a large buffer stays.
_MOST_BLOCK_PER_BYTE = 4


def _has_device_memory(x: Any) -> bool:
    is_dense = isinstance(x, Tensor) and x.is_dense() and storage.has_value(x)
    return is_dense and 0 not in x.shape and not storage.is_on_host(x)


def blocks_under(values: Any) -> set[int]:
    """The addresses of the device's memory under the tensors in any nesting of containers."""
    if isinstance(values, list | tuple | dict):
        inside = values.values() if isinstance(values, dict) else values
        return set().union(*map(blocks_under, inside))
    return {storage.block_address(values)} if _has_device_memory(values) else set()


class Saved:
    """A tensor that an operator or a PyLayer has saved.

    Attributes:
        original: The tensor, until its memory has been given up.
        stand_in: A tensor of ours with its layout, or None for one that never moves.
        extent: If it has a stand-in, where its bytes start and stop in their block.
    """

    def __init__(self, x: Tensor, call: Call, is_operators: bool) -> None:
        self.call, self.shape = call, x.shape
        # An operator's own output refers to its node, which refers to this.
        self.original: Tensor | None = x.detach() if is_operators else x
        self.stand_in: Tensor | None = None
        self.version = x.inplace_version if x.is_dense() and storage.has_value(x) else None
        if _has_device_memory(x) and not x.persistable and min(x.strides, default=0) >= 0:
            self.stand_in = storage.alias(x) if is_operators else alias_in_graph(x)
            self.extent = _extent(x)
            call.add(self)

    @property
    def has_changed(self) -> bool:
        if self.original is None or self.version is None or not storage.has_value(self.original):
            return False
        return self.original.inplace_version != self.version

    def for_pylayer(self) -> Tensor:
        self.call.require()
        return self.stand_in if self.original is None else self.original

    def for_operator(self, is_last_use: bool) -> Tensor:
        """Paddle keeps this object for as long as the graph, and so it must let go by itself."""
        if self.has_changed:
            raise UsageError(
                f"An offloaded layer needs a tensor of shape {self.shape} for its gradient, but it "
                "was changed in place after forward. Change a clone, or use the out-of-place "
                "operation."
            )
        self.call.require()
        tensor = self.original if self.stand_in is None else self.stand_in
        if tensor is None:
            raise UsageError(
                "Backward has already run through this offloaded layer. Pass retain_graph=True to "
                "the first call."
            )
        if is_last_use:
            self.original = self.stand_in = None
        return tensor


class _Block(NamedTuple):
    """The bytes `start` to `stop` of a block, and the saved tensors that lie in them."""

    start: int
    stop: int
    views: list[weakref.ref[Saved]]


def _extent(x: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.strides, strict=True))
    return x.offset, x.offset + (last + 1) * x.element_size()


def _alive(references: Iterable[weakref.ref[Saved]]) -> list[Saved]:
    return [saved for ref in references if (saved := ref()) and saved.stand_in is not None]


class Call:
    """It lives for as long as any of its saved tensors, and so goes with its graph.

    Attributes:
        arguments: The blocks under the layer's arguments.
        lasting: Blocks that would stay on the device anyway, such as the layer's weights.
        before: The call that backward should need after this one.
    """

    def __init__(self, arguments: set[int], lasting: set[int], tracker: Any) -> None:
        self.arguments, self.lasting, self._tracker = arguments, lasting, tracker
        self.before: weakref.ref[Call] | None = None
        self._saved: list[weakref.ref[Saved]] = []
        self._blocks: list[_Block] = []
        self._leaving: Transfer | None = None
        self._arriving: Transfer | None = None

    def add(self, saved: Saved) -> None:
        self._saved.append(weakref.ref(saved))

    def send(self, shared: Collection[int]) -> Transfer:
        """Begin to copy all but the `shared` blocks, which another call has been given too."""
        by_block: dict[int, list[Saved]] = defaultdict(list)
        for saved in _alive(self._saved):
            by_block[storage.block_address(saved.stand_in)].append(saved)
        sources = []
        for address, views in by_block.items():
            starts, stops = zip(*(saved.extent for saved in views), strict=True)
            start, stop = min(starts), max(stops)
            is_worth_it = stop - start >= max(_LEAST_BYTES, stop // _MOST_BLOCK_PER_BYTE)
            if is_worth_it and address not in shared and address not in self.lasting:
                self._blocks.append(_Block(start, stop, list(map(weakref.ref, views))))
                first = views[starts.index(start)].stand_in
                sources.append(storage.retyped(first, paddle.uint8, stop - start))
        self._leaving = Transfer.to_host(sources)
        return self._leaving

    def release(self) -> None:
        """Give up the device's memory. A tensor that has changed stays, for backward to refuse."""
        if self._leaving is not None:
            self._leaving.wait_on_device()
        for saved in (saved for block in self._blocks for saved in _alive(block.views)):
            if not saved.has_changed:
                saved.original = None
                storage.give_up_memory(saved.stand_in)

    def fetch(self) -> Transfer | None:
        """Begin to copy back whatever is on the host."""
        if (left := self._leaving) is None:
            return None
        left.wait_on_host()
        left.wait_on_device()
        sources, targets = [], []
        for block, source in zip(self._blocks, left.on_host, strict=True):
            if views := [saved for saved in _alive(block.views) if saved.original is None]:
                whole = operators.empty([block.stop], paddle.uint8)
                for saved in views:
                    storage.put_over_memory(
                        saved.stand_in, storage.shared_run(whole, *saved.extent)
                    )
                sources.append(source)
                targets.append(storage.shared_run(whole, block.start, block.stop))
        self._blocks, self._leaving = [], None
        self._arriving = Transfer.to_device(sources, targets)
        return self._arriving

    def require(self) -> None:
        """Backward is about to read one of its tensors."""
        self._tracker.reach(self)
        if self._arriving is not None:
            self._arriving.wait_on_device()
            self._arriving = None
