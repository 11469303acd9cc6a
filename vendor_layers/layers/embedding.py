"""An embedding whose table is split along the vocabulary."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor, nn

from vendor_layers.core.layout import Layout, Shard, whole_number
from vendor_layers.layers.base import ParallelLayer, takes_paddles_operator
from vendor_layers.mesh import collectives
from vendor_layers.paddle_internals import layers as paddle_layers
from vendor_layers.paddle_internals.groups import Group
from vendor_layers.paddle_internals.tracing import untraced
from vendor_layers.parallel.tensor.ids import check_ids
from vendor_layers.parallel.tensor.lookup import own_rows, rows_of
from vendor_layers.parallel.tensor.matmuls import require_dtype
from vendor_layers.tensors.deferred import pending_checks
from vendor_layers.tensors.dtypes import cast, require_local


class VocabParallelEmbedding(ParallelLayer, paddle_layers.VocabParallelEmbedding):
    """Replicated ids in, replicated vectors out. Any vocabulary size works, unpadded."""

    padding_idx: int | None = None  # as in the `nn.Embedding` that it was made from

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        weight_attr: Any = None,
        mp_group: Group | None = None,
        name: str | None = None,
    ) -> None:
        self._join(mp_group, name)
        rows = whole_number("num_embeddings", num_embeddings)
        layout = Layout((rows, whole_number("embedding_dim", embedding_dim)), 0)
        shard = Shard(layout, self.world_size, self.rank)
        self.num_embeddings = self.origin_num_embeddings = rows
        self.vocab_start_index, self.vocab_end_index = shard.ranges[0]
        self._size = list(shard.shape)
        self._weight_attr = weight_attr
        self.weight = self._new_parameter(layout, weight_attr)

    @untraced
    def forward(self, x: Tensor) -> Tensor:
        if not self.is_mp and self.padding_idx is None and takes_paddles_operator(self):
            return nn.functional.embedding(x, self.weight)
        spoiler = None
        if self._peers.dispatcher.device != "cpu" and self.weight.is_floating_point():
            require_dtype(self._peers.dispatcher, self.weight.dtype)
        if paddle.in_dynamic_mode():
            if self.is_mp or not x.is_dist():
                require_local("VocabParallelEmbedding", x)
            is_training = self.training and paddle.is_grad_enabled() and not x.is_dist()
            is_training &= not self.weight.stop_gradient or pending_checks.has_settled
            spoiler = check_ids(x, self.num_embeddings, "token id", is_training=is_training)
        if spoiler is None:
            return self._look_up(x)
        vectors = self._look_up(x * (spoiler == 0).astype(x.dtype))
        return vectors + cast(spoiler.unsqueeze(-1), vectors.dtype)

    def _look_up(self, x: Tensor) -> Tensor:
        if not self.is_mp:
            self._check_alone()
            if self.padding_idx is None:
                return rows_of(self.weight, x)
        span = self.vocab_start_index, self.vocab_end_index
        vectors = own_rows(self.weight, x, span, self.padding_idx)
        return collectives.reduce_from(vectors, self._peers.comm) if self.is_mp else vectors
