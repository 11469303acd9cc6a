"""The sequence-parallel layers, under one of the two spellings that real builds export."""

from __future__ import annotations

import paddle
from paddle.distributed.fleet.utils import sequence_parallel_utils

from vendor_layers.core import settings
from vendor_layers.errors import UsageError

from ... import calls
from . import _collectives as collectives

_PREFIXES = {"prefixed": "XPU", "plain": ""}


class _Column(sequence_parallel_utils.ColumnSequenceParallelLinear):
    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        calls["ColumnSequenceParallelLinear"] += 1
        gathered = collectives.gather_sequence(x, self.model_parallel_group)
        return paddle.nn.functional.linear(gathered, self.weight, self.bias)


class _Row(sequence_parallel_utils.RowSequenceParallelLinear):
    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        calls["RowSequenceParallelLinear"] += 1
        partial = paddle.matmul(x, self.weight)
        output = collectives.reduce_scatter_sequence(partial, self.model_parallel_group)
        # As in Paddle, the bias gradient stays partial until the sequence-parallel hooks sum it.
        return output if self.bias is None else output + self.bias


def _export() -> None:
    spelling = settings.env_lower("VENDOR_LAYERS_EMULATED_SPELLING") or "prefixed"
    if spelling not in _PREFIXES:
        raise UsageError(
            f"VENDOR_LAYERS_EMULATED_SPELLING={spelling!r} is not known. Use prefixed or plain."
        )
    for layer in (_Column, _Row):
        layer.__name__ = layer.__qualname__ = _PREFIXES[spelling] + layer.__bases__[0].__name__
        globals()[layer.__name__] = layer


_export()
