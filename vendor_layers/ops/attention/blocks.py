"""Attention as a sum over tiles, each on the backend's `attention_block` if that takes it.

Nothing here records a gradient. Backward visits the same tiles, and gives each the statistics of
the whole softmax.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers.backend import AttentionOptions, AttentionResult, Refusal
from vendor_layers.errors import BackendError
from vendor_layers.ops.attention import masks, pieces, portable_blocks
from vendor_layers.ops.attention.portable_blocks import at_least_some, finite_or_zero, summed_to
from vendor_layers.ops.attention.runs import Run, part_of, place_in
from vendor_layers.ops.attention.tiles import Tile, Visibility
from vendor_layers.paddle_internals import operators
from vendor_layers.resolver import resolve
from vendor_layers.tensors.dtypes import HALVES, cast, widened
from vendor_layers.tensors.views import contiguous

FORWARD, BACKWARD = "attention_block", "attention_block_gradients"
NO_BLOCKS = Refusal(
    f"the backend has no {FORWARD}, so its attention has no dropout and gives no log-sum-exp",
    'Leave dropout at 0 and return_lse off where you can, and use method="ulysses" over a group.',
)
_TRAINED_MASK = Refusal("a backend's kernel gives the mask no gradient", "Detach the mask.")
Tensors = Sequence[Tensor]


def has_kernel() -> bool:
    return isinstance(resolve().implementations[FORWARD], str)


def note_if_portable() -> None:
    """Record a fallback if the backend has an attention, but none in blocks."""
    if not has_kernel():
        answer = resolve().implementations[FORWARD]
        resolve().decline("attention", answer if isinstance(answer, Refusal) else NO_BLOCKS)


def wide_dtype(dtype: Any) -> Any:
    return paddle.float32 if dtype in HALVES else dtype


def _added(first: Tensors, second: Tensors) -> list[Tensor]:
    """In the memory of `first`, unless that is a view."""
    return [a.add_(b) if a.is_contiguous() else a + b for a, b in zip(first, second, strict=True)]


def _merged(first: Tensors, second: Tensors) -> list[Tensor]:
    """One `AttentionResult` from those of two sets of keys."""
    peak = paddle.maximum(first[1], second[1])
    base = finite_or_zero(peak)
    a, b = (total * (own - base).exp() for _, own, total in (first, second))
    divisor = at_least_some(total := a + b)
    return [first[0] * (a / divisor) + second[0] * (b / divisor), peak, total]


class Sum:
    """What the tiles have given so far for a run of tokens, in at least float32."""

    def __init__(
        self,
        tokens: range,
        shapes: Sequence[Sequence[int]],
        dtype: Any,
        fills: Sequence[float] = (0, 0),
        combine: Callable[[Tensors, Tensors], list[Tensor]] = _added,
    ) -> None:
        self.tokens, self._shapes, self._dtype = tokens, shapes, dtype
        self._fills, self._combine = fills, combine
        self._tensors: list[Tensor] | None = None

    @classmethod
    def of_gradients(cls, run: Run) -> Sum:
        return cls(run.tokens, [x.shape for x in run.tensors], wide_dtype(run.tensors[0].dtype))

    @classmethod
    def of_results(cls, queries: Run, value_width: int) -> Sum:
        query = queries.tensors[0]
        shapes = [[*query.shape[:3], width] for width in (value_width, 1, 1)]
        return cls(queries.tokens, shapes, wide_dtype(query.dtype), (0, -math.inf, 0), _merged)

    @property
    def tensors(self) -> list[Tensor]:
        if self._tensors is None:
            pairs = zip(self._shapes, self._fills, strict=False)
            self._tensors = [paddle.full(shape, fill, self._dtype) for shape, fill in pairs]
        return self._tensors

    def add(self, rows: range, tokens: range, parts: Tensors) -> None:
        """It may keep `parts`, and change them later."""
        self.add_at(place_in(self.tokens, rows, tokens), parts)

    def add_at(self, place: Sequence[range], parts: Tensors) -> None:
        parts = [widened(x) for x in parts]
        if list(parts[0].shape) == list(self._shapes[0]):
            is_first = self._tensors is None
            self._tensors = parts if is_first else self._combine(self.tensors, parts)
            return
        self._tensors = [contiguous(x) for x in self.tensors]
        found = self._combine([part_of(x, place) for x in self._tensors], parts)
        for x, part in zip(self._tensors, found, strict=True):
            operators.write_part(x, part, place)


class Blocks:
    """The tiles of one call, forward and later backward.

    Attributes:
        mask: The whole sequence's. It is set only during a pass, since it is an input.
        mask_gradient: Set during backward if the mask is trained.
    """

    def __init__(self, options: AttentionOptions, trains_mask: bool) -> None:
        self.mask: Tensor | None = None
        self.mask_gradient: Sum | None = None
        self._options, self._trains_mask = replace(options, mask=None), trains_mask
        self._dropped_by_backend: set[int] = set()  # the seeds of those calls

    def forward(self, tiles: Sequence[Tile], queries: Run, keys: Run, into: Sum) -> None:
        self._forward_over(tiles, replace(self._options, mask=self.mask), queries, keys, into)

    def backward(
        self, tiles: Sequence[Tile], queries: Run, keys: Run, dquery: Sum, dkeys: Sum
    ) -> None:
        """`queries` has the query, the three of the whole result, and the result's gradient. The
        gradient of the log-sum-exp may follow."""
        options, five = replace(self._options, mask=self.mask), queries.tensors[:5]
        self._backward_over(tiles, options, Run(queries.tokens, five), keys, dquery, dkeys)
        if len(queries.tensors) == len(five):
            return
        # The slope of a score is its weight times (grad · value - grad · out). With these three,
        # that is its weight times the gradient of the log-sum-exp.
        query, out, peak, total, _, dlse = queries.tensors
        first = cast((paddle.arange(out.shape[3]) == 0).astype("float32"), out.dtype)
        out, grad = (x.expand(out.shape) for x in (cast(-dlse, out.dtype), first))
        queries = Run(queries.tokens, [query, contiguous(out), peak, total, contiguous(grad)])
        keys = Run(keys.tokens, [keys.tensors[0], paddle.zeros_like(keys.tensors[1])])
        self._backward_over(
            tiles, replace(options, dropout=0.0), queries, keys, dquery, dkeys, True
        )

    def _forward_over(
        self, tiles: Sequence[Tile], options: AttentionOptions, queries: Run, keys: Run, into: Sum
    ) -> None:
        for tile in tiles:
            tensors = *queries.at(tile.rows, tile.queries), *keys.at(tile.rows, tile.keys)
            into.add(tile.rows, tile.queries, self._forward(tensors, _of_tile(options, tile)))

    def _backward_over(
        self,
        tiles: Sequence[Tile],
        options: AttentionOptions,
        queries: Run,
        keys: Run,
        dquery: Sum,
        dkeys: Sum,
        without_values: bool = False,
    ) -> None:
        for tile in tiles:
            tensors = *queries.at(tile.rows, tile.queries), *keys.at(tile.rows, tile.keys)
            dq, dk, dv, *dmask = self._backward(tensors, _of_tile(options, tile))
            dquery.add(tile.rows, tile.queries, [dq])
            dkeys.add(tile.rows, tile.keys, [dk, paddle.zeros_like(dv) if without_values else dv])
            if self.mask_gradient is not None and options.mask is not None:
                place = _in_mask(options.mask, tile)  # a band makes the tile's own mask larger
                self.mask_gradient.add_at(place, [summed_to(dmask[0], list(map(len, place)))])

    def _forward(self, tensors: Tensors, options: AttentionOptions) -> Tensors:
        query, key, value = tensors
        found = self._on_backend(FORWARD, query, key, value, options)
        if found is not None:
            if options.dropout:
                self._dropped_by_backend.add(options.seed)
            return found
        if options.documents is not None:
            return pieces.by_length(self._forward, tensors, options)
        if options.window is None:
            return portable_blocks.forward(query, key, value, options)
        tiles, queries, keys = _along_window([query], [key, value], options)
        into = Sum.of_results(queries, value.shape[3])
        self._forward_over(tiles, options, queries, keys, into)
        return into.tensors

    def _backward(self, tensors: Tensors, options: AttentionOptions) -> Tensors:
        query, out, peak, total, grad, key, value = tensors
        arguments = query, key, value, options, AttentionResult(out, peak, total), grad
        # Only the kernel that has dropped the weights knows which those were.
        is_theirs = bool(options.dropout) and options.seed in self._dropped_by_backend
        if is_theirs or not options.dropout:
            if (found := self._on_backend(BACKWARD, *arguments)) is not None:
                return found
            if is_theirs:
                raise BackendError(
                    f"Backend {resolve().backend.name} took a call with dropout in {FORWARD}, so "
                    f"its {BACKWARD} must take it too. Refuse such a call in {FORWARD}."
                )
        if options.documents is not None:
            return pieces.by_length(self._backward, tensors, options)
        if options.window is None:
            return portable_blocks.gradients(*arguments, self._trains_mask)
        tiles, queries, keys = _along_window(tensors[:5], tensors[5:], options)
        dquery, dkeys = Sum.of_gradients(Run(queries.tokens, [query])), Sum.of_gradients(keys)
        self._backward_over(tiles, options, queries, keys, dquery, dkeys)
        return *dquery.tensors, *dkeys.tensors

    def _on_backend(self, operation: str, *arguments: Any) -> Tensors | None:
        """Users know all of these calls as `attention`, so a fallback goes by that name."""
        dispatcher = resolve()
        if not has_kernel():
            return None
        if self._trains_mask:
            return dispatcher.refused("attention", _TRAINED_MASK)
        kernel = dispatcher.kernels.get(operation)
        found = kernel(*arguments) if kernel else Refusal(f"the backend has no {operation}")
        if found is not None and not isinstance(found, Refusal):
            dispatcher.calls[operation] += 1
            return found
        # A packed call goes to the same kernel again, in pieces.
        return None if arguments[3].is_packed else dispatcher.refused("attention", found)


def _in_mask(mask: Tensor, tile: Tile) -> list[range]:
    spans = tile.rows, range(mask.shape[1]), tile.queries, tile.keys
    return [span if size > 1 else range(1) for span, size in zip(spans, mask.shape, strict=True)]


def _of_tile(options: AttentionOptions, tile: Tile) -> AttentionOptions:
    mask = None if options.mask is None else part_of(options.mask, _in_mask(options.mask, tile))
    if tile.band is not None:
        band = masks.band_visibility(len(tile.queries), len(tile.keys), *tile.band)
        mask = masks.restricted(mask, band)
    seed = hash((options.seed, tile.rows.start, tile.queries.start, tile.keys.start)) % 2**62
    return AttentionOptions(
        tile.causal, mask, options.scale, tile.documents, tile.window, options.dropout, seed
    )


def _along_window(
    by_query: Tensors, by_key: Tensors, options: AttentionOptions
) -> tuple[list[Tile], Run, Run]:
    batch, length = by_query[0].shape[:2]
    tokens = range(length)
    tiles = Visibility.of(options, batch, length, length).tiles(tokens, tokens, packs=False)
    return tiles, Run(tokens, by_query), Run(tokens, by_key)
