"""The weighted sum of each token's rows, on the XPU's `moe_combine`."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from vendor_layers.paddle_internals import operators
from vendor_layers.paddle_internals.amp import without_autocast
from vendor_layers.tensors import Function, cast


class Combine(Function):
    """The kernel checks no index and may skip no weight, so unused slots get a row of zeros.

    Its gradient kernel is left out: the source does not say that it adds where slots share a row.
    """

    label = "moe_token_unpermute"

    def __init__(self, index: Tensor) -> None:
        self._index = index

    def forward(self, *inputs: Any) -> tuple[Tensor, tuple[Tensor, ...]]:
        rows, probs = inputs
        work = rows.dtype if rows.dtype == probs.dtype else paddle.float32
        with without_autocast():
            index, weights = self._index.clip(max=len(rows)), cast(probs, work)
            used = paddle.where(weights == 0, paddle.full_like(index, len(rows)), index)
            out = operators.moe_combine(_padded(cast(rows, work)), weights, used.astype("int32"))
            return cast(out, rows.dtype), (rows, probs, index)

    def backward(self, saved: Any, *grads: Tensor) -> list[Tensor | None]:
        rows, probs, index = saved
        grad, weights = cast(grads[0], paddle.float32).unsqueeze(1), cast(probs, paddle.float32)
        results: list[Tensor | None] = [None, None]
        if self.needs[0]:
            total = paddle.zeros([len(rows) + 1, rows.shape[1]], "float32")
            terms = (grad * weights.unsqueeze(2)).flatten(0, 1)
            results[0] = cast(total.index_add(index.flatten(), 0, terms)[:-1], rows.dtype)
        if self.needs[1]:
            picked = _padded(cast(rows, paddle.float32)).index_select(index.flatten())
            picked = picked.reshape([*index.shape, -1])
            is_junk = (weights == 0).unsqueeze(2) & ~picked.isfinite()
            picked = paddle.where(is_junk, paddle.zeros_like(picked), picked)
            results[1] = cast((picked * grad).sum(2), probs.dtype)
        return results


def _padded(rows: Tensor) -> Tensor:
    return paddle.concat([rows, paddle.zeros([1, rows.shape[1]], rows.dtype)])
