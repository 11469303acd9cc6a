"""Dense float64 references in NumPy. Each returns its result, and the gradient as a function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

Array = np.ndarray
Reference = tuple[Array, Callable[[Array], tuple[Any, ...]]]


def _sum_to(full: Array, like: Array) -> Array:
    full = full.sum(tuple(range(full.ndim - like.ndim)))
    return full.sum(tuple(axis for axis, n in enumerate(like.shape) if n == 1), keepdims=True)


def linear(x: Array, weight: Array, bias: Array | None) -> Reference:
    def gradients(grad: Array) -> tuple[Array, ...]:
        rows = grad.reshape(-1, weight.shape[1])
        return grad @ weight.T, x.reshape(-1, weight.shape[0]).T @ rows, rows.sum(0)

    return x @ weight + (0 if bias is None else bias), gradients


def reciprocal_rms(x: Array, axes: int, epsilon: float) -> Array:
    return ((x * x).mean(tuple(range(-axes, 0)), keepdims=True) + epsilon) ** -0.5


def rms_norm(x: Array, weight: Array, epsilon: float) -> Reference:
    rstd = reciprocal_rms(x, weight.ndim, epsilon)
    unit = x * rstd

    def gradients(grad: Array) -> tuple[Array, ...]:
        along = (grad * weight * unit).mean(tuple(range(-weight.ndim, 0)), keepdims=True)
        return rstd * (grad * weight - unit * along), _sum_to(grad * unit, weight)

    return unit * weight, gradients


def rotary_mul(x: Array, cos: Array, sin: Array, mode: str) -> Reference:
    width = x.shape[-1]
    first = np.arange(width // 2) * (1 if mode == "half" else 2)
    second = first + (width // 2 if mode == "half" else 1)
    turn = np.zeros((width, width))
    turn[second, first], turn[first, second] = -1, 1

    def gradients(grad: Array) -> tuple[Array, ...]:
        dx = grad * cos + (grad * sin) @ turn.T
        return dx, _sum_to(grad * x, cos), _sum_to(grad * (x @ turn), sin)

    return x * cos + (x @ turn) * sin, gradients


def swiglu(gate: Array, up: Array) -> Reference:
    sigmoid = np.exp(-np.logaddexp(0, -gate))
    slope = sigmoid * (1 + gate * (1 - sigmoid))
    return gate * sigmoid * up, lambda grad: (grad * up * slope, grad * gate * sigmoid)


def _softmax(scores: Array) -> Array:
    peak = scores.max(-1, keepdims=True)
    weights = np.exp(scores - np.where(np.isinf(peak), 0, peak))
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1)


def attention(
    query: Array, key: Array, value: Array, causal: bool, mask: Array | None, scale: float | None
) -> Reference:
    scale = query.shape[3] ** -0.5 if scale is None else scale
    group = query.shape[2] // key.shape[2]
    q, k, v = (x.swapaxes(1, 2) for x in (query, key.repeat(group, 2), value.repeat(group, 2)))
    scores = q @ k.swapaxes(2, 3) * scale
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if causal:
        queries, keys = scores.shape[2:]
        scores = np.where(np.tri(queries, keys, keys - queries, bool), scores, -np.inf)
    weights = _softmax(scores)

    def shared(grad: Array) -> Array:
        batch, _, keys, width = grad.shape
        return grad.reshape(batch, -1, group, keys, width).sum(2).swapaxes(1, 2)

    def gradients(grad: Array) -> tuple[Array, ...]:
        grad = grad.swapaxes(1, 2)
        dweights = grad @ v.swapaxes(2, 3)
        dscores = weights * (dweights - (dweights * weights).sum(-1, keepdims=True)) * scale
        dkey, dvalue = dscores.swapaxes(2, 3) @ q, weights.swapaxes(2, 3) @ grad
        return (dscores @ k).swapaxes(1, 2), shared(dkey), shared(dvalue)

    return (weights @ v).swapaxes(1, 2), gradients


def take_rows(table: Array, ids: Array) -> Reference:
    def gradients(grad: Array) -> tuple[Array, ...]:
        total = np.zeros_like(table)
        np.add.at(total, ids, grad)
        return (total,)

    return table[ids], gradients


def moe_token_unpermute(rows: Array, sorted_indices: Array, probs: Array) -> Reference:
    padded = np.concatenate([rows, np.zeros((len(sorted_indices), rows.shape[1]))])
    chosen, spread = take_rows(padded, sorted_indices.reshape(probs.shape))

    def gradients(grad: Array) -> tuple[Array, ...]:
        drows = spread(grad[:, None] * probs[..., None])[0][: len(rows)]
        return drows, (chosen * grad[:, None]).sum(-1)

    return (chosen * probs[..., None]).sum(1), gradients


def cross_entropy(logits: Array, target: Array, smoothing: float, ignored: int = -100) -> Reference:
    counted = target != ignored
    size = logits.shape[-1]
    wanted = (1 - smoothing) * np.eye(size)[target * counted] + smoothing / size
    shifted = logits - logits.max(-1, keepdims=True)
    loss = np.log(np.exp(shifted).sum(-1)) - (wanted * shifted).sum(-1)
    slope = _softmax(logits) - wanted
    return loss * counted, lambda grad: (slope * (grad * counted)[..., None],)
