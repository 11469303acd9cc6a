"""Rows of a table that may be split along the vocabulary, and may be quantised."""

from __future__ import annotations

import paddle
from paddle import Tensor, nn

from vendor_layers.layout import Range
from vendor_layers.ops.arguments import zeros_from
from vendor_layers.parallel.tensor.encoded import encoding_of
from vendor_layers.tensors.kinds import cast, widened


def rows_of(table: Tensor, ids: Tensor) -> Tensor:
    if (encoding := encoding_of(table)) is None:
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
    local = ids - start
    mine = (local >= 0) & (local < stop - start)
    mine = mine if padding is None else mine & (ids != padding)
    vectors = rows_of(table, local * mine.astype(local.dtype))
    wide = widened(vectors)  # not every device has a 16-bit `where`
    return cast(paddle.where(mine.unsqueeze(-1), wide, paddle.zeros_like(wide)), vectors.dtype)
