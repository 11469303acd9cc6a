"""Stands in for the XPU's flash attention, after Paddle's `phi/kernels/xpu/flash_attn*.cc`.

Those call a library whose source is closed. What they leave open is not emulated.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from vendor_layers.testing.emulator.kunlunxin.products import for_attention
from vendor_layers.testing.emulator.python_kernels import Input, Output, kernel, require
from vendor_layers.testing.emulator.unwritten import note_unwritten


def _product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return for_attention(a).astype("float64") @ for_attention(b).astype("float64")


@dataclass
class _Call:
    """Sequences laid end to end. `bias` is `[sequences, heads or 1, queries, keys]`."""

    query: Input
    key: Input
    value: Input
    query_offsets: Sequence[int]
    key_offsets: Sequence[int]
    scale: float
    causal: bool
    bias: np.ndarray | None = None
    dropout: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        query, key, value = self.query, self.key, self.value
        require(query.dtype == key.dtype == value.dtype, "queries, keys and values of one dtype")
        require(
            key.shape[:-1] == value.shape[:-1] and key.shape[-1] == query.shape[-1],
            "keys as wide as the queries, and a value for each",
        )
        require(query.shape[-2] % key.shape[-2] == 0, "key heads that divide the query heads")
        require(
            not self.causal or list(self.query_offsets) == list(self.key_offsets),
            "as many queries as keys if it is causal: its source does not say how they align",
        )
        self.scale = self.scale or query.shape[-1] ** -0.5

    def _sequences(self) -> Iterator[tuple[slice, slice, np.ndarray, list[np.ndarray]]]:
        """Each one's queries and keys, its scores, and its three inputs with the heads first."""
        rows = [x.read().reshape(-1, *x.shape[-2:]) for x in (self.query, self.key, self.value)]
        group = rows[0].shape[1] // rows[1].shape[1]
        bounds = map(itertools.pairwise, (self.query_offsets, self.key_offsets))
        for index, (own, seen) in enumerate(zip(*bounds, strict=True)):
            queries, keys = slice(*own), slice(*seen)
            query = rows[0][queries].swapaxes(0, 1)
            key, value = (x[keys].repeat(group, 1).swapaxes(0, 1) for x in rows[1:])
            scores = (_product(query, key.swapaxes(1, 2)) * self.scale).astype("float32")
            if self.bias is not None:
                scores = scores + self.bias[index]
            if self.causal:
                scores = np.where(np.tri(scores.shape[1], dtype=bool), scores, -np.inf)
            yield queries, keys, scores.astype("float64"), [query, key, value]

    def dropping(self, dropout: float, seed: Input | None) -> _Call:
        """The library takes the seed as an int32, and no offset."""
        require(not dropout or seed is not None, "a fixed seed with dropout here")
        self.dropout, self.seed = dropout, 0 if seed is None else int(seed.read()[0]) % 2**32
        return self

    def _kept(self, sequence: int, shape: Sequence[int]) -> np.ndarray | float:
        if not self.dropout:
            return 1.0
        chances = np.random.default_rng([self.seed, sequence]).random(shape)
        return (chances >= self.dropout) / (1 - self.dropout)

    def forward(self, out: Output, _softmax: Output, statistics: Output, seed: Output) -> None:
        shape = [*self.query.shape[:-1], self.value.shape[-1]]
        result = np.full(shape, np.nan).reshape(-1, *shape[-2:])
        lengths = np.diff(self.query_offsets)
        lse = np.full([len(lengths), shape[-2], lengths.max()], np.nan)
        for n, (queries, _, scores, (_, _, value)) in enumerate(self._sequences()):
            peak = scores.max(-1, keepdims=True, initial=-np.inf)
            total = (weights := np.exp(scores - peak)).sum(-1, keepdims=True)
            weights *= self._kept(n, weights.shape) / total
            result[queries] = _product(weights, value).swapaxes(0, 1)
            lse[n, :, : lengths[n]] = (peak + np.log(total))[..., 0]
        out.write(result.reshape(shape), self.query.dtype)
        statistics.write(lse, "float32")
        seed.write(np.array([self.seed, 0]), "int64")

    def backward(self, out: Input, lse: Input, out_grad: Input, outputs: Sequence[Output]) -> None:
        require(None not in outputs, "the query, the key and the value all to want a gradient")
        inputs = self.query, self.key, self.value
        grads = [np.full(x.shape, np.nan).reshape(-1, *x.shape[-2:]) for x in inputs]
        results, incoming = (x.read().reshape(-1, *x.shape[-2:]) for x in (out, out_grad))
        statistics = lse.read()
        for n, (queries, keys, scores, (query, key, value)) in enumerate(self._sequences()):
            weights = np.exp(scores - statistics[n, :, : scores.shape[1], None])
            grad, kept = incoming[queries].swapaxes(0, 1), self._kept(n, weights.shape)
            mean = (grad * results[queries].swapaxes(0, 1)).sum(-1, keepdims=True)
            slopes = weights * (_product(grad, value.swapaxes(1, 2)) * kept - mean) * self.scale
            weights *= kept
            grads[0][queries] = _product(slopes, key).swapaxes(0, 1)
            for total, left, right in ((grads[1], slopes, query), (grads[2], weights, grad)):
                by_head = _product(left.swapaxes(1, 2), right)
                grouped = by_head.reshape(total.shape[1], -1, *by_head.shape[1:])
                total[keys] = grouped.sum(1).swapaxes(0, 1)
        for output, total, x in zip(outputs, grads, inputs, strict=True):
            output.write(total.reshape(x.shape), x.dtype)


def _require_plain(dropout: float, returns_softmax: bool = False) -> None:
    require(not returns_softmax, "return_softmax to be false")
    require(dropout == 0, "a dropout of 0 here, since this kernel's dropout is not emulated")


def _batched(query: Input, key: Input, value: Input, causal: bool, mask: Input | None) -> _Call:
    require(all(len(x.shape) == 4 for x in (query, key, value)), "inputs of [B, S, N, D]")
    (batch, queries, heads, _), keys = query.shape, key.shape[1]
    require(key.shape[0] == batch, "one batch size")
    starts = np.arange(batch + 1)
    call = _Call(query, key, value, list(starts * queries), list(starts * keys), 0, causal)
    if mask is not None:
        require(mask.dtype == query.dtype, "a mask of the queries' dtype, which it adds")
        require(len(mask.shape) in (3, 4), "a mask of [B, queries, keys] or [B, N, queries, keys]")
        if mask.shape in ([batch, *some, queries, keys] for some in ([], [1], [heads])):
            call.bias = mask.read().reshape(batch, -1, queries, keys)
        else:
            note_unwritten("flash_attn", "a mask that needs no broadcasting")
            call.bias = np.full([batch, 1, 1, 1], np.nan)
    return call


def _packed(
    inputs: Sequence[Input], offsets: Sequence[Input], longest: Sequence[int], *options: float
) -> _Call:
    require(all(len(x.shape) == 3 for x in inputs), "inputs of [tokens, N, D]")
    require(all(x.dtype == "int32" for x in offsets), "int32 offsets")
    bounds = [x.read().tolist() for x in offsets]
    require(len(bounds[0]) == len(bounds[1]), "as many offsets for the keys as for the queries")
    for own, most, x in zip(bounds, longest, inputs, strict=False):
        require(own[0] == 0 and own[-1] <= x.shape[0], "offsets from 0 to the number of tokens")
        require(all(0 <= n <= most for n in np.diff(own)), "no sequence longer than max_seqlen")
    query, key, value = inputs
    return _Call(query, key, value, bounds[0], bounds[1], options[0], bool(options[1]))


def _row_masked(query: Input, key: Input, value: Input, causal: bool, bounds: Input) -> _Call:
    """For each key, `bounds` gives the rows from and to which it is hidden."""
    call, (batch, queries, heads, _) = _batched(query, key, value, causal, None), query.shape
    require(bounds.dtype == "int32", "int32 row indices")
    require(
        bounds.shape
        in ([batch, n, key.shape[1], k] for n in (1, key.shape[2], heads) for k in (1, 2, 4)),
        "row indices of [B, heads or 1, keys, 1, 2 or 4]",
    )
    edges, row = list(np.moveaxis(bounds.read()[:, :, None], -1, 0)), np.arange(queries)[:, None]
    if len(edges) == 1:
        edges.append(queries)
    elif len(edges) == 2 and not causal:
        edges = [edges[0], queries, 0, edges[1]]
    runs = [
        (start <= row) & (row < stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)
    ]
    hidden = np.any(runs, axis=0).repeat(heads // bounds.shape[1], 1)
    call.bias = np.where(hidden, -np.inf, 0).astype("float32")
    return call


@kernel("TTTttfbbbsOOOO")
def flash_attn(
    query: Input,
    key: Input,
    value: Input,
    seed: Input | None,
    mask: Input | None,
    dropout: float,
    causal: bool,
    returns_softmax: bool,
    is_test: bool,
    _generator: str,
    *outputs: Output,
) -> None:
    _require_plain(0, returns_softmax)
    _batched(query, key, value, causal, mask).dropping(0 if is_test else dropout, seed).forward(
        *outputs
    )


@kernel("TTTTTTtTfbOOO")
def flash_attn_grad(
    query: Input,
    key: Input,
    value: Input,
    out: Input,
    lse: Input,
    seed: Input,
    mask: Input | None,
    grad: Input,
    dropout: float,
    causal: bool,
    *outputs: Output,
) -> None:
    _batched(query, key, value, causal, mask).dropping(dropout, seed).backward(
        out, lse, grad, outputs
    )


@kernel("TTTHHttccffbbbsOOOO")
def flash_attn_unpadded(
    query: Input,
    key: Input,
    value: Input,
    query_offsets: Input,
    key_offsets: Input,
    _seed: Input | None,
    mask: Input | None,
    most_queries: int,
    most_keys: int,
    scale: float,
    dropout: float,
    causal: bool,
    _returns_softmax: bool,
    is_test: bool,
    _generator: str,
    *outputs: Output,
) -> None:
    _require_plain(0 if is_test else dropout)
    require(mask is None, "no mask here, since that is not emulated")
    offsets, longest = (query_offsets, key_offsets), (most_queries, most_keys)
    _packed((query, key, value), offsets, longest, scale, causal).forward(*outputs)


@kernel("TTTHHTTTtTccffbOOO")
def flash_attn_unpadded_grad(
    query: Input,
    key: Input,
    value: Input,
    query_offsets: Input,
    key_offsets: Input,
    out: Input,
    lse: Input,
    _seed: Input,
    _mask: Input | None,
    grad: Input,
    most_queries: int,
    most_keys: int,
    scale: float,
    dropout: float,
    causal: bool,
    *outputs: Output,
) -> None:
    _require_plain(dropout)
    offsets, longest = (query_offsets, key_offsets), (most_queries, most_keys)
    _packed((query, key, value), offsets, longest, scale, causal).backward(out, lse, grad, outputs)


@kernel("TTTTtfbbbsOOOO")
def flashmask_attention(
    query: Input,
    key: Input,
    value: Input,
    bounds: Input,
    _seed: Input | None,
    dropout: float,
    causal: bool,
    returns_softmax: bool,
    is_test: bool,
    _generator: str,
    *outputs: Output,
) -> None:
    _require_plain(0 if is_test else dropout, returns_softmax)
    _row_masked(query, key, value, causal, bounds).forward(*outputs)


@kernel("TTTTTTTTfbOOO")
def flashmask_attention_grad(
    query: Input,
    key: Input,
    value: Input,
    bounds: Input,
    out: Input,
    lse: Input,
    _seed: Input,
    grad: Input,
    dropout: float,
    causal: bool,
    *outputs: Output,
) -> None:
    _require_plain(dropout)
    _row_masked(query, key, value, causal, bounds).backward(out, lse, grad, outputs)
