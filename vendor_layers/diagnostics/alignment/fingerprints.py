"""A few sums that stand for a tensor. Those of its parts add up to those of the whole.

Most are projections on pseudo-random directions, so the distance between two fingerprints estimates
that between their tensors. A parameter's directions depend on every index. An activation is rows
(tokens or samples) of features, and meshes deal rows out in any order, so a row has no index. It is
told apart by the row of the layer's input that it was computed from.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from vendor_layers.core.layout import Range

PROJECTIONS, PAIRED_PROJECTIONS = 16, 8
_ROWS, _COLUMNS, _INPUTS, _INTEGERS = range(4)  # independent streams of weights
_CHUNK = 2**16  # values at a time, so that their float64 copies stay in the cache
_HUGE = 1e30  # masks use a dtype's least value for minus infinity


@dataclass
class Fingerprint:
    """Values that are not finite are counted, and are zero in every sum.

    Attributes:
        part: Which part of the whole this is, if that is known. Equal parts are copies.
        width: That of the rows for which `projections` hold, or 0 if positions are unknown.
        paired: Projections of each value times its partner. An output's partner is its row of the
            input, and an update's is the size of its gradient.
        paired_with: What kind of partner that is, or empty if there is none.
        weight_squares, paired_weight_squares: For an update, those of the weight that it changed.
        calls: How many tensors were added up, not counting the parts of one.
        terms: How many ranks of a tensor group each gave different values, of no known part.
        spread: How far the copies on `spread_ranks` are apart, where they should be equal.
    """

    dtype: str
    count: int = 0
    nans: int = 0
    infinities: int = 0
    total: float = 0.0
    squares: float = 0.0
    part: str = ""
    width: int = 0
    projections: list[float] = field(default_factory=list)
    paired_with: str = ""
    paired: list[float] = field(default_factory=list)
    paired_squares: float = 0.0
    weight_squares: float = 0.0
    paired_weight_squares: float = 0.0
    calls: int = 1
    terms: int = 1
    spread: float = 0.0
    spread_ranks: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        lengths = PROJECTIONS * bool(self.width), PAIRED_PROJECTIONS * bool(self.paired_with)
        if (len(self.projections), len(self.paired)) != lengths:
            raise ValueError("a fingerprint has the wrong number of projections")
        squares = self.squares, self.paired_squares, self.weight_squares, self.paired_weight_squares
        if min(self.count, self.width, *squares) < 0:
            raise ValueError("a fingerprint has a negative size")

    @property
    def norm(self) -> float:
        return math.sqrt(self.squares)

    @property
    def is_scalar(self) -> bool:
        return self.count == self.calls * self.terms

    @property
    def is_integer(self) -> bool:
        return "float" not in self.dtype

    def __add__(self, other: Fingerprint) -> Fingerprint:
        if not (self.count and other.count):
            return self if self.count else other
        has_positions = self.width == other.width
        has_partners = self.paired_with == other.paired_with
        widest = max(self, other, key=lambda fingerprint: fingerprint.spread)
        return Fingerprint(
            self.dtype,
            part=self.part if self.part == other.part else "",
            width=self.width * has_positions,
            projections=_added(self.projections, other.projections) if has_positions else [],
            paired_with=self.paired_with * has_partners,
            paired=_added(self.paired, other.paired) if has_partners else [],
            terms=max(self.terms, other.terms),
            spread=widest.spread,
            spread_ranks=widest.spread_ranks,
            **{name: getattr(self, name) + getattr(other, name) for name in _SUMS},
        )

    def scaled(self, factor: float, square: float | None = None) -> Fingerprint:
        """That of the tensor times `factor`. With `square=factor`, of so many copies of it."""
        square = factor * factor if square is None else square
        return replace(
            self,
            total=self.total * factor,
            squares=self.squares * square,
            projections=[x * factor for x in self.projections],
            paired=[x * factor for x in self.paired],
            paired_squares=self.paired_squares * square,
        )

    def unpaired(self) -> Fingerprint:
        return replace(self, paired_with="", paired=[])

    def without_positions(self) -> Fingerprint:
        return replace(self.unpaired(), width=0, projections=[])


_SUMS = (
    *("count", "nans", "infinities", "total", "squares", "calls"),
    *("paired_squares", "weight_squares", "paired_weight_squares"),
)


def _added(first: list[float], second: list[float]) -> list[float]:
    return [x + y for x, y in zip(first, second, strict=True)]


def rms(values: list[float]) -> float:
    return math.hypot(*values) / math.sqrt(max(len(values), 1))


def gap(first: list[float], second: list[float]) -> float:
    """The estimated norm of the difference between the tensors with these projections."""
    return math.dist(first, second) / math.sqrt(max(len(first), 1))


def ratio(difference: float, size: float) -> float:
    return difference / size if size else math.inf if difference else 0.0


def share_positions(a: Fingerprint, b: Fingerprint) -> bool:
    return a.width == b.width > 0


def distance(a: Fingerprint, b: Fingerprint, floor: float = 0.0, row_bias: float = 0.0) -> float:
    """An estimate of |a - b| / max(|a|, |b|, floor), from whatever both fingerprints have.

    `row_bias` is the share of a row's rounding error that all the rows may have in common.
    """
    if a.is_scalar and b.is_scalar:  # sums of losses do not depend on the micro-batches
        return ratio(abs(a.total - b.total), max(a.norm, b.norm, abs(a.total), abs(b.total), floor))
    norm = max(a.norm, b.norm, floor)
    found = [ratio(abs(a.norm - b.norm), norm)]
    if share_positions(a, b):
        # What rows have in common adds up faster than their norm does, and so do its errors.
        biased = norm * row_bias * math.sqrt(a.count / a.width)
        size = max(norm, biased, rms(a.projections), rms(b.projections))
        found.append(ratio(gap(a.projections, b.projections), size))
    else:
        size = norm if a.is_integer else norm * math.sqrt(max(a.count, b.count))
        found.append(ratio(abs(a.total - b.total), max(size, abs(a.total), abs(b.total))))
    if share_positions(a, b) and a.paired_with == b.paired_with != "":
        own = max(math.sqrt(max(a.paired_squares, b.paired_squares)), rms(a.paired), rms(b.paired))
        size = own * ratio(norm, max(a.norm, b.norm)) if own else 0.0
        found.append(ratio(gap(a.paired, b.paired), size) / 2)  # it has the input's error too
    return max(found)


def _weights(indices: np.ndarray, stream: int, count: int) -> np.ndarray:
    """`count` numbers of variance 1 for each index. Records depend on them, so they never change.

    It is the SplitMix64 hash, which no release of NumPy can alter and which has no state.
    """
    keys = indices.astype(np.uint64)[:, None] * np.uint64(64)
    x = keys + np.arange(stream * 16 + 1, stream * 16 + 1 + count, dtype=np.uint64)
    x *= np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return ((x >> np.uint64(11)) * 2.0**-52 - 1) * math.sqrt(3)


class Span(NamedTuple):
    """The runs of an axis of `length` that a rank holds, and which of them it counts."""

    length: int
    ranges: tuple[Range, ...]
    counted: tuple[bool, ...]

    @classmethod
    def whole(cls, length: int) -> Span:
        return cls(length, ((0, length),), (True,))

    @property
    def size(self) -> int:
        return sum(stop - start for start, stop in self.ranges)

    @property
    def indices(self) -> np.ndarray:
        return np.concatenate([np.arange(*run) for run in self.ranges])

    @property
    def mask(self) -> np.ndarray:
        return np.repeat(self.counted, [stop - start for start, stop in self.ranges])


@functools.lru_cache(maxsize=32)
def _column_weights(columns: Span, stream: int) -> np.ndarray:
    return _weights(columns.indices[columns.mask], stream, PROJECTIONS)


def _floats(values: np.ndarray) -> np.ndarray:
    """Paddle gives bfloat16 as uint16. Integers are labels, so near ones must end up far apart."""
    if values.dtype == np.uint16:
        values = (values.astype(np.uint32) << 16).view(np.float32)
    if values.dtype.kind == "f":
        return values.astype(np.float64)
    return _weights(values.ravel(), _INTEGERS, 1).reshape(values.shape)


def _chunks(matrix: np.ndarray) -> Iterator[slice]:
    rows = max(1, _CHUNK // max(matrix.shape[1], 1))
    return (slice(start, start + rows) for start in range(0, len(matrix), rows))


def _counted(matrix: np.ndarray, columns: Span) -> np.ndarray:
    return matrix if all(columns.counted) else matrix[:, columns.mask]


def _tally(found: Fingerprint, chunk: np.ndarray) -> np.ndarray:
    """Counts and clears what is not finite, and returns each row's sum of squares."""
    squares = np.einsum("ij,ij->i", chunk, chunk)
    if not squares.sum() < _HUGE * _HUGE:
        nans, finite = int(np.isnan(chunk).sum()), np.abs(chunk) < _HUGE
        found.nans += nans
        found.infinities += chunk.size - int(finite.sum()) - nans
        chunk[~finite] = 0
        squares = np.einsum("ij,ij->i", chunk, chunk)
    found.squares += float(squares.sum())
    return squares


class RowKeys(NamedTuple):
    """What tells the rows of a layer's input apart, and changes little if a row does."""

    shape: tuple[int, ...]
    kind: str
    weights: np.ndarray
    squares: np.ndarray


def of_activation(
    values: np.ndarray, dtype: str, columns: Span | None, keys: RowKeys | None = None
) -> Fingerprint:
    """`columns` is None if this rank's features lie at unknown places."""
    return _of_rows(values, dtype, columns, keys, None)


def of_input(
    values: np.ndarray, dtype: str, columns: Span | None
) -> tuple[Fingerprint, RowKeys | None]:
    """Its rows have keys only if this rank holds all their features."""
    if "float" not in dtype:
        weights = _weights(values.ravel(), _INPUTS, PAIRED_PROJECTIONS)
        keys = RowKeys(values.shape, "integers", weights, np.ones(values.size))
    elif columns is not None and columns.size == columns.length:
        rows = math.prod(values.shape[:-1])
        weights, kind = np.empty((rows, PAIRED_PROJECTIONS)), f"{columns.length} features"
        keys = RowKeys(values.shape[:-1], kind, weights, np.empty(rows))
        return _of_rows(values, dtype, columns, None, keys), keys
    else:
        keys = None
    return _of_rows(values, dtype, columns, None, None), keys


@np.errstate(all="ignore")
def _of_rows(
    values: np.ndarray, dtype: str, span: Span | None, keys: RowKeys | None, fill: RowKeys | None
) -> Fingerprint:
    width = values.shape[-1] if values.ndim else 1
    columns = span or Span.whole(width)
    matrix = _counted(values.reshape(math.prod(values.shape[:-1]), width), columns)
    weights = _column_weights(columns, _COLUMNS)
    if span is None or (keys and keys.shape != values.shape[:-1]):
        keys = None
    found = Fingerprint(dtype, matrix.size)
    sums, paired = np.zeros(matrix.shape[1]), np.zeros(PAIRED_PROJECTIONS)
    for rows in _chunks(matrix):
        squares = _tally(found, chunk := _floats(matrix[rows]))
        sums += chunk.sum(0)
        if keys:
            paired += (chunk @ weights[:, :PAIRED_PROJECTIONS] * keys.weights[rows]).sum(0)
            found.paired_squares += float(squares @ keys.squares[rows])
        if fill:
            fill.weights[rows] = chunk @ _column_weights(columns, _INPUTS)[:, :PAIRED_PROJECTIONS]
            fill.squares[rows] = squares
    found.total = float(sums.sum())
    if span is not None and span.length:
        found.width, found.projections = span.length, (sums @ weights).tolist()
        found.part = "" if span.size == span.length else str(span.ranges)
    if keys:
        found.paired_with, found.paired = keys.kind, paired.tolist()
    return found


class Region(NamedTuple):
    """What a rank holds of a parameter: a span of each axis, or only a `run` of those values.

    Attributes:
        is_placed: False if the spans give only the sizes, and the true positions are unknown.
    """

    spans: tuple[Span, ...]
    part: str = ""
    is_placed: bool = True
    run: Range | None = None


@np.errstate(all="ignore")
def of_parameter(
    values: np.ndarray,
    dtype: str,
    region: Region,
    before: np.ndarray | None = None,
    gradient: np.ndarray | None = None,
) -> Fingerprint:
    """That of a weight or a gradient; or with `before`, that of the update which led to `values`.

    Adam moves a weight by the same step however small its gradient, even if that is only rounding
    noise. So an update is also projected with each value weighted by the size of its gradient.
    """
    *leading, columns = region.spans or (Span.whole(1),)
    indices, counted = np.zeros(1, np.int64), np.ones(1, bool)
    for span in leading:
        indices = (indices[:, None] * span.length + span.indices).ravel()
        counted = (counted[:, None] & span.mask).ravel()
    width = columns.size
    start, stop = region.run or (0, len(indices) * width)
    found = Fingerprint(dtype, part=f"{region.part}{region.run or ''}")
    if stop <= start:
        return found
    held = slice(start // width, -(-stop // width))
    indices, counted = indices[held], counted[held]

    def as_matrix(array: np.ndarray) -> np.ndarray:
        if region.run:
            array = np.pad(array.ravel()[: stop - start], (start % width, -stop % width))
        matrix = _counted(array.reshape(-1, width), columns)
        return matrix if counted.all() else matrix[counted]

    matrix = as_matrix(values)
    found.count = int(as_matrix(np.ones(stop - start, bool)).sum()) if region.run else matrix.size
    earlier, sizes = (None if x is None else as_matrix(x) for x in (before, gradient))
    indices, weights = indices[counted], _column_weights(columns, _COLUMNS)
    projections, paired = np.zeros(PROJECTIONS), np.zeros(PAIRED_PROJECTIONS)
    for rows in _chunks(matrix):
        chunk, row_weights = _floats(matrix[rows]), _weights(indices[rows], _ROWS, PROJECTIONS)
        if earlier is not None:
            chunk, weight = chunk - _floats(earlier[rows]), _finite(chunk)
            found.weight_squares += _squares(weight)
        _tally(found, chunk)
        found.total += float(chunk.sum())
        projections += (chunk @ weights * row_weights).sum(0)
        if earlier is not None and sizes is not None:
            size = np.abs(_finite(_floats(sizes[rows])))
            chunk, weight = chunk * size, weight * size
            paired += (chunk @ weights * row_weights).sum(0)[:PAIRED_PROJECTIONS]
            found.paired_squares += _squares(chunk)
            found.paired_weight_squares += _squares(weight)
    if region.is_placed:
        found.width, found.projections = columns.length, projections.tolist()
    if region.is_placed and sizes is not None:
        found.paired_with, found.paired = "gradient", paired.tolist()
    return found


def _squares(chunk: np.ndarray) -> float:
    return float(np.einsum("ij,ij->", chunk, chunk))


def _finite(chunk: np.ndarray) -> np.ndarray:
    if _squares(chunk) < _HUGE * _HUGE:
        return chunk
    return np.where(np.abs(chunk) < _HUGE, chunk, 0)
