"""Compares the ranks' pieces of a tensor with the dense one, and guesses why they differ."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from vendor_layers.core.layout import Layout

Pieces = Sequence[np.ndarray]


def peak(values: np.ndarray) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


@dataclass(frozen=True)
class Cuts:
    """Activations declare no layout, so we try those that they may have.

    Attributes:
        layouts: Those of the parameters.
        grid: The ranks' numbers along context, y and x.
    """

    layouts: Sequence[Layout]
    grid: tuple[int, int, int]

    def of(self, dense: np.ndarray, pieces: Pieces) -> list[Pieces]:
        """Each way to cut `dense` into pieces of these shapes."""
        found, shapes = _along_one_axis(dense, pieces, self.layouts), [p.shape for p in pieces]
        if max(self.grid) == len(pieces) or set(shapes) == {dense.shape}:
            return found
        context, y, x = self.grid
        places = list(np.ndindex(self.grid))
        # Each a degree and every rank's place: the tensor group as a whole, or its parts in turn.
        by_context, whole = (context, [c for c, _, _ in places]), (y * x, [*range(y * x)] * context)
        by_y, by_x = (y, [j for _, j, _ in places]), (x, [i for _, _, i in places])
        for order in ((by_context, whole), (by_context, by_y, by_x), (by_context, by_x, by_y)):
            ways: list[Pieces] = [[dense] * len(pieces)]
            for degree, ranks in (step for step in order if step[0] > 1):
                ways += [cut for way in ways for cut in self._further(way, shapes, degree, ranks)]
            found += [way for way in ways if [piece.shape for piece in way] == shapes]
        return found

    def _further(
        self, way: Pieces, shapes: list[tuple[int, ...]], degree: int, ranks: list[int]
    ) -> Iterator[Pieces]:
        for axis, (size, wanted) in enumerate(zip(way[0].shape, shapes[0], strict=False)):
            if size == wanted and [p.shape[axis] for p in way] == [s[axis] for s in shapes]:
                continue
            yield [np.array_split(p, degree, axis)[r] for p, r in zip(way, ranks, strict=True)]
            for layout in self.layouts:
                if all(piece.shape[axis] == sum(layout.parts) for piece in way):
                    yield [
                        replace(layout, shape=piece.shape, axis=axis).take(piece, degree, rank)
                        for piece, rank in zip(way, ranks, strict=True)
                    ]


def _along_one_axis(dense: np.ndarray, pieces: Pieces, layouts: Sequence[Layout]) -> list[Pieces]:
    shapes = [piece.shape for piece in pieces]
    if all(shape == dense.shape for shape in shapes):
        return [[dense] * len(pieces)]
    if any(len(shape) != dense.ndim for shape in shapes):
        return []
    axes = [axis for axis in range(dense.ndim) if any(s[axis] != dense.shape[axis] for s in shapes)]
    if len(axes) != 1:
        return []
    axis, degree = axes[0], len(pieces)
    sizes = tuple(shape[axis] for shape in shapes)
    found: list[Pieces] = []
    for layout in layouts:
        if sum(layout.parts) == dense.shape[axis] and layout.sizes(degree) == sizes:
            same = Layout(dense.shape, axis, layout.parts, layout.granularity, layout.kv_heads)
            found.append([same.take(dense, degree, rank) for rank in range(degree)])
    if sum(sizes) == dense.shape[axis]:
        found.append(np.split(dense, list(itertools.accumulate(sizes[:-1])), axis))
    return found


@dataclass
class Comparison:
    """Every rank's tensor beside what it should be. Errors are fractions of `scale`."""

    actual: Pieces
    expected: Pieces
    is_whole: bool
    scale: float
    tolerance: float

    @np.errstate(invalid="ignore")
    def _distance(self, first: Pieces, second: Pieces) -> float:
        gaps = [np.where(a == b, 0, np.abs(a - b)) for a, b in zip(first, second, strict=True)]
        worst = float(np.max([gap.max(initial=0) for gap in gaps]))
        return worst / self.scale if math.isfinite(worst) else math.inf

    @property
    def error(self) -> float:
        return self._distance(self.actual, self.expected)

    @property
    def matches(self) -> bool:
        return self.error <= self.tolerance

    def _would_match(self, pieces: Pieces) -> bool:
        return self._distance(pieces, self.expected) <= self.tolerance

    def is_multiple(self, factor: float) -> bool:
        return self._would_match([piece / factor for piece in self.actual])

    @property
    def is_partial(self) -> bool:
        """Whether the ranks' tensors add up to the right one."""
        return self.is_whole and self._would_match([np.sum(self.actual, 0)] * len(self.actual))

    @property
    def is_offset(self) -> bool:
        """Whether every row is wrong by the same vector."""
        if any(piece.ndim < 2 or math.prod(piece.shape[:-1]) < 2 for piece in self.actual):
            return False
        pairs = zip(self.actual, self.expected, strict=True)
        return self._would_match([a - (a - b)[(0,) * (a.ndim - 1)] for a, b in pairs])

    @property
    def is_reordered(self) -> bool:
        actual, expected = (
            np.sort(np.concatenate([piece.ravel() for piece in pieces]))
            for pieces in (self.actual, self.expected)
        )
        return self._distance([actual], [expected]) <= self.tolerance


def activation_cause(found: Comparison) -> str:
    degree = len(found.actual)
    if found.is_partial:
        return (
            "each rank holds a partial sum, so an all-reduce is missing. Use a row-parallel "
            "layer, or mpu.reduce_from_tensor_model_parallel_region."
        )
    if found.is_multiple(degree):
        return f"it is {degree} times too large, so a complete value was summed over the ranks."
    if found.is_offset:
        return (
            "every row is off by the same vector, so a bias is added on every rank before the "
            "all-reduce. Add it after."
        )
    if found.is_reordered:
        return (
            "it holds the right values in another order, so shards are joined or cut wrongly. "
            "Give a fused weight its output_sizes."
        )
    return (
        "this code takes a shard for the whole. Look for a fused weight without output_sizes, a "
        "head cut in two for want of granularity, or a norm, softmax or mean over a split axis. "
        "Attention over a shared sequence needs its group, and each rank's own positions."
    )


def activation_gradient_cause(found: Comparison) -> str:
    degree = len(found.actual)
    if found.is_partial:
        return (
            "each rank holds part of this gradient, so a replicated tensor enters split work "
            "without mpu.copy_to_tensor_model_parallel_region."
        )
    if found.is_multiple(degree):
        return (
            f"it is {degree} times too large, so a complete gradient was summed over the ranks. "
            "Look for a second copy_to_tensor_model_parallel_region, or a gather that needs "
            "tensor_parallel_output_grad=False."
        )
    return (
        "a collective here has no gradient, or the wrong one. Use mpu's mappings, not "
        "paddle.distributed, and check each gather's tensor_parallel_output_grad."
    )


def parameter_gradient_cause(found: Comparison, is_marked: bool) -> str:
    degree = len(found.actual)
    if found.is_partial and is_marked:
        return "it is unreduced: nothing has summed its gradient. Use mpu.GradientReducer."
    if found.is_partial:
        return (
            "it is unreduced: each rank saw only a shard of the data, as a norm does under "
            "sequence parallel. Use one of Paddle's optimizers, or an mpu.GradientReducer."
        )
    if found.is_multiple(degree):
        remedy = "Remove its sequence_parallel mark." if is_marked else "Remove the extra sum."
        return f"it is {degree} times too large: a complete gradient was summed again. {remedy}"
    if found.is_multiple(1 / degree):
        return f"it is {degree} times too small: it was averaged over the ranks, not summed."
    return activation_gradient_cause(found)
