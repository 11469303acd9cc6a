"""What attention keeps and needs, for rows that are each one causal document.

Shorter documents need less. The figures are bytes for each value, as in `operations`.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from vendor_layers.footprint.costs import Cost, in_turn
from vendor_layers.footprint.run import Run, Share, heads_of

# As in `ops/attention`, which imports Paddle.
_FEWEST_QUERIES = 256  # in a piece of a window
_FEWEST_ON_A_RING, _MOST_IMBALANCE = 1024, 1.25
_SLAB_SCORES, _SLAB_QUERIES = 1 << 22, 64


class _Call(NamedTuple):
    rows: int
    length: int
    heads: int
    kv_heads: int
    width: int

    @property
    def queries(self) -> int:
        return self.rows * self.length * self.heads * self.width

    @property
    def keys(self) -> int:
        """And the values."""
        return 2 * self.rows * self.length * self.kv_heads * self.width


def attention(run: Run, share: Share, window: int | None) -> Cost:
    call = _Call(share.rows, share.length, share.heads, share.kv_heads, run.config.head_width)
    if (ranks := run.execution.context_parallel) == 1 or not call.heads:
        return _on_one_rank(run, call, window)
    if takes_a_ring(ranks, call.heads, call.kv_heads, run.length):
        return _in_blocks(run, call, ranks)
    heads, kv_heads = _most_heads(call.heads, call.kv_heads, ranks)
    traded = call._replace(length=run.length, heads=heads, kv_heads=kv_heads)
    given = run.itemsize * (call.queries + call.keys)
    return _on_one_rank(run, traded, window).beside(forward=given)


@functools.cache
def _most_heads(heads: int, kv_heads: int, ranks: int) -> tuple[int, int]:
    return max(heads_of(heads, kv_heads, ranks, rank) for rank in range(ranks))


def takes_a_ring(ranks: int, heads: int, kv_heads: int, length: int) -> bool:
    """Otherwise the context ranks trade tokens for heads."""
    if heads < ranks or length >= _FEWEST_ON_A_RING * ranks:
        return True
    return _most_heads(heads, kv_heads, ranks)[0] * ranks > _MOST_IMBALANCE * heads


def _cleaning(run: Run, call: _Call) -> float:
    """Before any kernel, hidden values that are not finite are replaced, in float32 copies."""
    return 17 * call.queries + (2 * run.itemsize + 1) * call.keys


def _in_blocks(run: Run, call: _Call, ranks: int) -> Cost:
    """On a ring, or with dropout. No scores are kept, and the sums are float32."""
    size, q, k, dropout = run.itemsize, call.queries, call.keys, run.config.attention_dropout
    is_ring = ranks > 1
    moved = 1.5 * size * (q + k) * is_ring  # so that every rank has equal work
    kept = (1 + size) * (q + k) + size * q + moved
    forward = _cleaning(run, call) + size * (3 * q + 2.5 * k * is_ring)
    if _has_flash(run) and (run.kernels.flash_drops or not dropout):
        return Cost(kept, forward, kept + (7 + 2 * size) * q + size * k)
    keys = -(-call.length // 2) if is_ring else call.length
    across = call.rows * call.heads * keys
    slab = min(across * keys, max(_SLAB_SCORES, _SLAB_QUERIES * across))
    backward = kept + 24 * q + (20 if is_ring else 4) * k + (24 if dropout else 20) * slab
    return Cost(kept, forward + 12 * slab, backward)


def _has_flash(run: Run) -> bool:
    kernels = run.kernels
    return run.precision in kernels.flash and run.config.head_width in kernels.flash_widths


def _pieces(length: int, window: int | None) -> list[int]:
    """The scores of one head of one row, in each of the calls that a window is computed in."""
    if window is None or window >= length:
        return [length**2]
    step = max(window, _FEWEST_QUERIES)
    first = (length - 1) % step + 1
    later = (length - first) // step
    return [first**2] + [step * (step + (step if n else first)) for n in range(later)]


def _on_one_rank(run: Run, call: _Call, window: int | None) -> Cost:
    if run.config.attention_dropout and run.kernels.flash:
        return _in_blocks(run, call, ranks=1)
    size, kernels, q, k = run.itemsize, run.kernels, call.queries, call.keys
    has_window, pieces = window is not None and window < call.length, _pieces(call.length, window)
    cleaning = _cleaning(run, call)
    joined = k * (len(pieces) > 1)  # each piece has its own copy of the keys before it
    if _has_flash(run):
        kept = (1 + size) * (q + k) + size * q
        masking = 0
        if has_window and not kernels.has_windows:
            kept, masking = kept + q + size * joined + sum(pieces), 16 * max(pieces)
        return Cost(kept, max(cleaning, kept + masking), kept + (4 + size) * q + size * k)
    heads, dropped = call.rows * call.heads, 5 * bool(run.config.attention_dropout)
    largest = heads * max(pieces)
    kept = 5 * (q + k) + 4 * joined + (8 + dropped) * heads * sum(pieces)
    scores = Cost(
        kept,
        kept + 4 * largest + 4 * max(pieces) * (1 + has_window) + 20 * q + size * k,
        kept + max((5 if dropped else 8) * largest + 4 * q, 8 * q + 4 * k),
    )
    return in_turn(Cost(forward=cleaning), scores)
