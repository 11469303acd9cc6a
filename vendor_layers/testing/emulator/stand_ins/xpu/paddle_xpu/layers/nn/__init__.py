"""Replacements for Paddle's linear layers. They keep Paddle's constructors and their limits."""

from __future__ import annotations

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel

from ... import calls
from . import _collectives as collectives
from . import sequence_parallel

__all__ = [
    "ColumnParallelLinear",
    "Linear",
    "RowParallelLinear",
    "parallel_matmul",
    "sequence_parallel",
]


class Linear(paddle.nn.Linear):
    def forward(self, input: paddle.Tensor) -> paddle.Tensor:
        calls["Linear"] += 1
        return super().forward(input)


class ColumnParallelLinear(meta_parallel.ColumnParallelLinear):
    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        calls["ColumnParallelLinear"] += 1
        group = self.model_parallel_group
        output = paddle.nn.functional.linear(collectives.copy(x, group), self.weight, self.bias)
        return collectives.gather_features(output, group) if self.gather_output else output


class RowParallelLinear(meta_parallel.RowParallelLinear):
    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        calls["RowParallelLinear"] += 1
        group = self.model_parallel_group
        if not self.input_is_parallel:
            x = collectives.split_features(x, group)
        output = collectives.reduce(paddle.matmul(x, self.weight), group)
        return output if self.bias is None else output + self.bias


class parallel_matmul(paddle.nn.Layer):
    """The output projection. `weight` is split by vocabulary if it is marked `is_distributed`."""

    def forward(
        self,
        x: paddle.Tensor,
        weight: paddle.Tensor,
        bias: paddle.Tensor | None = None,
        transpose_y: bool = False,
        tensor_parallel_output: bool = True,
        training: bool = True,
        tensor_parallel_degree: int | None = None,
    ) -> paddle.Tensor:
        calls["parallel_matmul"] += 1
        group = None
        if getattr(weight, "is_distributed", False):
            group = fleet.get_hybrid_communicate_group().get_model_parallel_group()
        output = paddle.matmul(collectives.copy(x, group), weight, transpose_y=transpose_y)
        if bias is not None:
            output = output + bias
        return output if tensor_parallel_output else collectives.gather_features(output, group)
