"""Dense float64 references for the layers. Each returns its result, and its gradient function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

Array = np.ndarray
Reference = tuple[Array, Callable[[Array], tuple[Any, ...]]]


def linear(x: Array, weight: Array, bias: Array | None) -> Reference:
    def gradients(grad: Array) -> tuple[Array, ...]:
        rows = grad.reshape(-1, weight.shape[1])
        return grad @ weight.T, x.reshape(-1, weight.shape[0]).T @ rows, rows.sum(0)

    return x @ weight + (0 if bias is None else bias), gradients


def take_rows(table: Array, ids: Array) -> Reference:
    def gradients(grad: Array) -> tuple[Array, ...]:
        total = np.zeros_like(table)
        np.add.at(total, ids, grad)
        return (total,)

    return table[ids], gradients


def cross_entropy(logits: Array, target: Array, smoothing: float, ignored: int = -100) -> Reference:
    counted = target != ignored
    size = logits.shape[-1]
    logits = np.where(counted[..., None], logits, 0)
    wanted = (1 - smoothing) * (np.arange(size) == target[..., None]) + smoothing / size
    shifted = logits - logits.max(-1, keepdims=True)
    loss = np.log(np.exp(shifted).sum(-1)) - (wanted * np.where(wanted, shifted, 0)).sum(-1)
    slope = np.exp(shifted) / np.exp(shifted).sum(-1, keepdims=True) - wanted
    return loss * counted, lambda grad: (slope * (grad * counted)[..., None],)
