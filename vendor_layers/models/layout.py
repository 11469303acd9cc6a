"""How activations lie over the tensor ranks, and the layers that suit each way.

This is the only part of the decoder that knows of sequence parallel and the 2-D layers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from paddle import Tensor, nn

from vendor_layers import mpu
from vendor_layers.core.layout import even_range
from vendor_layers.errors import UsageError
from vendor_layers.layers import layer_class
from vendor_layers.layers.grid import ColumnParallelLinear2D, RowParallelLinear2D
from vendor_layers.models import norms
from vendor_layers.models.config import Config
from vendor_layers.paddle_internals.groups import Group
from vendor_layers.tensors.views import take_rows


class ActivationLayout:
    """`[tokens, hidden]`, with the batch's rows end to end, and whole on every tensor rank."""

    column_class, row_class = "ColumnParallelLinear", "RowParallelLinear"
    splits_activations = False

    def __init__(self, config: Config) -> None:
        self.config = config
        self.expert_options: dict[str, Any] = {}

    @staticmethod
    def on_this_mesh(config: Config, sequence_parallel: bool) -> ActivationLayout:
        if mpu.get_tp_y_world_size() == 1:
            return (SequenceSplit if sequence_parallel else ActivationLayout)(config)
        if sequence_parallel:
            raise UsageError(
                "The 2-D layers split the sequence already. Leave sequence_parallel out."
            )
        return GridSplit(config)

    def initializer(self) -> nn.initializer.Initializer:
        spread = self.config.initializer_range
        return nn.initializer.Normal(0.0, spread) if spread else nn.initializer.Constant(0.0)

    def column(self, sizes: Sequence[int], has_bias: bool, **split: Any) -> nn.Layer:
        arguments = self.config.hidden_size, sum(sizes), self.initializer(), has_bias
        kind = layer_class(self.column_class)
        return kind(*arguments, gather_output=False, output_sizes=sizes, **split)

    def row(self, features: int, has_bias: bool, **split: Any) -> nn.Layer:
        arguments = features, self.config.hidden_size, self.initializer(), has_bias
        return layer_class(self.row_class)(*arguments, input_is_parallel=True, **split)

    def norm(self) -> Any:
        return norms.whole(self.config, self.config.hidden_size)

    def in_order(self, ids: Tensor) -> Tensor:
        """From `[batch, sequence]` to the order of the activations."""
        return ids.flatten()

    def by_row(self, x: Tensor, batch: int) -> Tensor:
        """From that order to `[batch, sequence, features]`."""
        return x.reshape([batch, x.shape[0] // batch, x.shape[1]])

    def own_tokens(self, marks: Tensor) -> Tensor:
        """From `[batch, sequence]` to this rank's tokens between the blocks."""
        marks = self.in_order(marks)
        if not self.splits_activations:
            return marks
        ranks = mpu.get_tp_x_world_size(), mpu.get_tp_x_rank()
        return take_rows(marks, *even_range(marks.shape[0], *ranks))

    def scatter(self, x: Tensor) -> Tensor:
        return x

    def gather(self, x: Tensor) -> Tensor:
        return x

    def attention_group(self) -> Group:
        return mpu.get_context_parallel_group()

    def to_heads(self, x: Tensor, tokens: int, width: int, is_cached: bool) -> Tensor:
        """From a column layer's output to `[batch, tokens, heads, width]`."""
        return x.reshape([-1, tokens, x.shape[-1] // width, width])

    def from_heads(self, x: Tensor, is_cached: bool) -> Tensor:
        return x.reshape([-1, x.shape[2] * x.shape[3]])


class SequenceSplit(ActivationLayout):
    """Between the blocks, each tensor rank has a run of those tokens."""

    column_class, row_class = "ColumnSequenceParallelLinear", "RowSequenceParallelLinear"
    splits_activations = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.expert_options = {"sequence_parallel": True}

    def scatter(self, x: Tensor) -> Tensor:
        return mpu.scatter_to_sequence_parallel_region(x)

    def gather(self, x: Tensor) -> Tensor:
        return mpu.gather_from_sequence_parallel_region(x, tensor_parallel_output_grad=False)


class GridSplit(ActivationLayout):
    """`[sequence / x, batch, hidden / y]`. Attention has a y share of the sequence, or with a
    cache all of it."""

    splits_activations = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.expert_options = {"tp_2d": True}

    def column(self, sizes: Sequence[int], has_bias: bool, **split: Any) -> nn.Layer:
        arguments = self.config.hidden_size, sum(sizes), self.initializer(), has_bias
        return ColumnParallelLinear2D(*arguments, output_sizes=sizes, **split)

    def row(self, features: int, has_bias: bool, **split: Any) -> nn.Layer:
        arguments = features, self.config.hidden_size, self.initializer(), has_bias
        return RowParallelLinear2D(*arguments, **split)

    def norm(self) -> Any:
        return norms.on_the_grid(self.config)

    def in_order(self, ids: Tensor) -> Tensor:
        return ids.transpose([1, 0])

    def by_row(self, x: Tensor, batch: int) -> Tensor:
        return x.transpose([1, 0, 2])

    def scatter(self, x: Tensor) -> Tensor:
        return mpu.scatter_to_2d_parallel_region(x)

    def gather(self, x: Tensor) -> Tensor:
        return mpu.gather_from_2d_parallel_region(x)

    def attention_group(self) -> Group:
        return mpu.get_attention_group()

    def to_heads(self, x: Tensor, tokens: int, width: int, is_cached: bool) -> Tensor:
        if is_cached:
            group = mpu.get_tp_y_group()
            x = mpu.gather_from_sequence_parallel_region(x, False, group, sequence_length=tokens)
        return super().to_heads(x.transpose([1, 0, 2]), tokens, width, is_cached)

    def from_heads(self, x: Tensor, is_cached: bool) -> Tensor:
        x = x.reshape([0, 0, -1]).transpose([1, 0, 2])
        return mpu.scatter_to_sequence_parallel_region(x, mpu.get_tp_y_group()) if is_cached else x
