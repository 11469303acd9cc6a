"""How a matrix `[out, in]` becomes int8 or NF4 codes, and back. Does not import Paddle.

int8 has one scale for each row. NF4 is bitsandbytes': one for each 64 values of the flattened
matrix. We keep those by row, so that they split as the rows do. Where a row is not whole blocks, it
starts part of the way through its first, and a block that spans rows is listed in each.
"""

from __future__ import annotations

import numpy as np

BFLOAT16, INT8, NF4 = KINDS = ("bfloat16", "int8", "nf4")
DTYPES = {BFLOAT16: "bfloat16", INT8: "int8", NF4: "uint8"}
BLOCK = 64  # and so every 64th row begins a block, whatever the width
INT8_MOST = 127
NF4_LEVELS = np.array(
    [
        *(-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
    ],
    np.float32,
)
"""The 16 values that NF4's codes stand for, before a block's scale."""
_BOUNDS = (NF4_LEVELS[:-1] + NF4_LEVELS[1:]) / 2
_TINY = np.float32(1e-38)
_RUN_VALUES = 1 << 20


def scales_in_a_row(kind: str, width: int) -> int:
    if kind == INT8:
        return 1
    return width // BLOCK if width % BLOCK == 0 else (width + BLOCK - 2) // BLOCK + 1


def phases(rows: np.ndarray, width: int) -> np.ndarray:
    """How far into its first block each of these rows starts."""
    return rows * width % BLOCK


def runs(kind: str, start: int, stop: int, rows: int, width: int) -> list[tuple[int, int]]:
    """Runs of rows that cover `start:stop`, are small, and can each be encoded alone."""
    if start == stop:
        return []
    if kind == NF4 and width % BLOCK:
        start, stop = start - start % BLOCK, min(rows, stop + -stop % BLOCK)
    step = max(1, _RUN_VALUES // (width * BLOCK)) * BLOCK
    return [(first, min(first + step, stop)) for first in range(start, stop, step)]


def encode(kind: str, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A code for each value of a run of float32 rows, and their scales."""
    with np.errstate(invalid="ignore"):  # a value that is not finite shows in its scale
        return _to_int8(rows) if kind == INT8 else _to_nf4(rows)


def _to_int8(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scales = np.abs(rows).max(1, keepdims=True)
    return np.rint(rows / np.maximum(scales, _TINY) * INT8_MOST).astype(np.int8), scales


def _to_nf4(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    count, width = rows.shape
    blocks = np.pad(rows.reshape(-1), (0, -rows.size % BLOCK)).reshape(-1, BLOCK)
    peaks = np.abs(blocks).max(1)
    divisors = np.maximum(peaks, _TINY)[:, None]
    scaled = blocks * (1 / divisors)
    if rows.size % BLOCK:  # bitsandbytes divides a last short block, which rounds differently
        scaled[-1] = blocks[-1] / divisors[-1]
    found = np.zeros(scaled.shape, np.uint8)
    for bound in _BOUNDS:  # several times quicker than a search
        found += scaled > bound
    ends = np.arange(count + 1)[:, None] * width
    places = ends[:-1] // BLOCK + np.arange(scales_in_a_row(NF4, width))
    places = np.minimum(places, (ends[1:] - 1) // BLOCK)
    return found.reshape(-1)[: rows.size].reshape(rows.shape), peaks[places]


def decode(kind: str, codes: np.ndarray, scales: np.ndarray, first_row: int = 0) -> np.ndarray:
    """The float32 values of whole rows of unpacked codes."""
    if kind == INT8:
        return codes.astype(np.float32) / INT8_MOST * scales
    count, width = codes.shape
    starts = phases(np.arange(first_row, first_row + count), width)
    places = (starts[:, None] + np.arange(width)) // BLOCK
    return NF4_LEVELS[codes] * np.take_along_axis(scales, places, 1)


def pack(codes: np.ndarray, axis: int) -> np.ndarray:
    """Two NF4 codes in a byte, the first in its high half."""
    lined = np.moveaxis(codes, axis, -1)
    lined = np.pad(lined, [(0, 0)] * (codes.ndim - 1) + [(0, lined.shape[-1] % 2)])
    return np.ascontiguousarray(np.moveaxis(lined[..., ::2] << 4 | lined[..., 1::2], -1, axis))


def unpack(packed: np.ndarray, axis: int, length: int) -> np.ndarray:
    lined = np.moveaxis(packed, axis, -1)
    both = np.stack([lined >> 4, lined & 15], -1).reshape(*lined.shape[:-1], 2 * lined.shape[-1])
    return np.moveaxis(both[..., :length], -1, axis)
