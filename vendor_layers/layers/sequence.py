"""Linear layers between which activations are split along axis 0, the sequence."""

from __future__ import annotations

from typing import Any

from paddle import Tensor

from vendor_layers.layers.linear import ColumnLayer, RowLayer
from vendor_layers.paddle_internals import layers as paddle_layers
from vendor_layers.paddle_internals.fleet import tensor_option
from vendor_layers.paddle_internals.tracing import untraced
from vendor_layers.parallel.tensor.functional import sequence_length_of


class ColumnSequenceParallelLinear(ColumnLayer, paddle_layers.ColumnSequenceParallelLinear):
    """A `ColumnParallelLinear` whose input is this rank's share of axis 0.

    The output is whole along axis 0. Its features are whole if `gather_output`, else this rank's.
    """

    def _join(self, mp_group: Any, name: str | None) -> None:
        super()._join(mp_group, name)
        self.sp_async_reduce_scatter = tensor_option("sp_async_reduce_scatter")
        self.recompute_allgather = tensor_option("recompute_allgather")

    @untraced
    def forward(self, x: Tensor, *, sequence_length: int | None = None) -> Tensor:
        """`sequence_length`, the whole length, saves the ranks asking each other for theirs."""
        if not self.is_mp:
            return self._dense(x, expects_shards=True)
        lengths = self._peers.shares("sequence", sequence_length_of(x), sequence_length)
        return self._column(x, lengths, self.recompute_allgather)


class RowSequenceParallelLinear(RowLayer, paddle_layers.RowSequenceParallelLinear):
    """A `RowParallelLinear` whose output is this rank's share of axis 0.

    Unlike Paddle's, its bias gradient is complete after backward, so the bias carries no
    `sequence_parallel` mark and Paddle's hooks leave it alone.
    """

    mp_scale = None

    def forward(self, x: Tensor) -> Tensor:
        if self.is_mp:
            return self._row(x, sequence_parallel=True)
        return self._dense(x, expects_shards=True)
