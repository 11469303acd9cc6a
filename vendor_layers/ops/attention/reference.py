"""Attention and its gradients in NumPy, against which the kit judges a backend."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from vendor_layers.ops.declaration import Reference, sum_to


def plain(
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    causal: bool,
    mask: np.ndarray | None,
    scale: float | None,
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
    peak = scores.max(-1, keepdims=True)
    weights = np.exp(scores - np.where(np.isinf(peak), 0, peak))
    weights = weights / np.maximum(weights.sum(-1, keepdims=True), 1)

    def shared(grad: np.ndarray) -> np.ndarray:
        batch, _, keys, width = grad.shape
        return grad.reshape(batch, -1, group, keys, width).sum(2).swapaxes(1, 2)

    def gradients(grad: np.ndarray) -> tuple[np.ndarray, ...]:
        grad = grad.swapaxes(1, 2)
        dweights = grad @ v.swapaxes(2, 3)
        dscores = weights * (dweights - (dweights * weights).sum(-1, keepdims=True))
        dkey, dvalue = dscores.swapaxes(2, 3) @ q * scale, weights.swapaxes(2, 3) @ grad
        found = (dscores @ k * scale).swapaxes(1, 2), shared(dkey), shared(dvalue)
        return found if mask is None or mask.dtype == bool else (*found, sum_to(dscores, mask))

    return (weights @ v).swapaxes(1, 2), gradients


def _each_alone(
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    runs: np.ndarray,
    causal: bool,
    scale: float | None,
) -> Reference:
    """Under a mask, a NaN would reach the other documents here, and so pass in a kernel."""
    places = [(row, runs[row] == run) for row in range(len(runs)) for run in np.unique(runs[row])]
    found = [
        plain(query[at][None], key[at][None], value[at][None], causal, None, scale) for at in places
    ]

    def joined(parts: Iterable[np.ndarray]) -> np.ndarray:
        tokens = np.concatenate([part[0] for part in parts])
        return tokens.reshape(*runs.shape, *tokens.shape[1:])

    def gradients(grad: np.ndarray) -> list[np.ndarray]:
        each = (back(grad[place][None]) for place, (_, back) in zip(places, found, strict=True))
        return [joined(parts) for parts in zip(*each, strict=True)]

    return joined(out for out, _ in found), gradients


def packed(
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    causal: bool,
    mask: np.ndarray | None,
    scale: float | None,
    segment_ids: np.ndarray | None,
    window: int | None,
) -> Reference:
    queries, keys = query.shape[1], key.shape[1]
    visible = np.ones((1, 1, queries, keys), bool)
    if segment_ids is not None:
        runs = np.cumsum(np.diff(segment_ids, axis=1, prepend=segment_ids[:, :1]) != 0, 1)
        if mask is None and window is None:
            return _each_alone(query, key, value, runs, causal, scale)
        visible = runs[:, None, :, None] == runs[:, None, None, :]
    if window is not None:
        visible = visible & ~np.tri(queries, keys, keys - queries - window, bool)
    if mask is None or mask.dtype == bool:
        return plain(query, key, value, causal, visible if mask is None else visible & mask, scale)
    out, gradients = plain(query, key, value, causal, np.where(visible, mask, -np.inf), scale)

    def with_the_masks_own_shape(grad: np.ndarray) -> tuple[np.ndarray, ...]:
        *found, of_mask = gradients(grad)
        return *found, sum_to(of_mask, mask)

    return out, with_the_masks_own_shape
