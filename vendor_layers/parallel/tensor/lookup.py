"""Rows of a table that may be split along the vocabulary, and may be quantised."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor, nn

from vendor_layers.core.layout import Range
from vendor_layers.mesh.records import USED_AS_HEAD
from vendor_layers.ops.arguments import zeros_from
from vendor_layers.parallel.tensor.quantized_weight import encoding_of
from vendor_layers.resolver import resolve
from vendor_layers.tensors import substitutes
from vendor_layers.tensors.dtypes import cast, widened
from vendor_layers.tensors.function import Function, Saved
from vendor_layers.tensors.views import as_matrix


class _Lookup(Function):
    """With the backend's gradient."""

    label = "An embedding"
    twice = True

    def forward(self, *inputs: Any) -> tuple[Tensor, Saved]:
        table, ids = inputs
        self._shape = table.shape
        return nn.functional.embedding(ids, table), (ids,)

    def backward(self, saved: Any, *grads: Tensor) -> Sequence[Tensor | None]:
        ids, grad, out = saved[0].flatten().astype("int64"), as_matrix(grads[0]), None
        if not paddle.is_grad_enabled():
            out = resolve().attempt("embedding_gradient", ids, grad, self._shape[0])
        if out is None:
            out = paddle.index_add(paddle.zeros(self._shape, grad.dtype), ids, 0, grad)
        return out, None


def _takes_backends_gradient(table: Tensor, ids: Tensor) -> bool:
    """Our gradients run only once, so leave Paddle's to a table that meets no other of ours."""
    meets_ours = getattr(table, USED_AS_HEAD, False) or getattr(table, "is_distributed", False)
    if not (meets_ours and paddle.in_dynamic_mode() and paddle.is_grad_enabled()):
        return False
    is_usual = table.dtype == paddle.float32 and table.is_dense() and 0 not in ids.shape
    return is_usual and resolve().implementations["embedding_gradient"] is not None


def rows_of(table: Tensor, ids: Tensor) -> Tensor:
    if (encoding := encoding_of(table)) is None:
        if _takes_backends_gradient(table, ids):
            return _Lookup()(table, ids.detach())
        return nn.functional.embedding(ids, table)
    if 0 in ids.shape or 0 in table.shape:
        return paddle.zeros([*ids.shape, encoding.shard.shape[1]], encoding.dtype)
    return encoding.look_up(table, ids)


def own_rows(table: Tensor, ids: Tensor, span: Range, padding: int | None = None) -> Tensor:
    """Zeros for the `padding` id, and for ids outside the `span` of them that `table` holds."""
    start, stop = span
    if start == stop or 0 in ids.shape:
        if encoding_of(table) is not None:
            return rows_of(table, ids)
        # Nothing to look up, but the table stays in the graph, as on the other ranks.
        return zeros_from([*ids.shape, table.shape[1]], table)
    local = substitutes.minus(ids, start)
    mine = (local >= 0) & (local < stop - start)
    mine = mine if padding is None else mine & (ids != padding)
    vectors = rows_of(table, local * mine.astype(local.dtype))
    wide = widened(vectors)  # not every device has a 16-bit `where`
    return cast(substitutes.zero_unless(mine.unsqueeze(-1), wide), vectors.dtype)
