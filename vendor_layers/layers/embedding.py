"""An embedding whose table is split along the vocabulary."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor, nn

from vendor_layers.layers.base import ParallelLayer
from vendor_layers.layout import Layout, Shard, whole_number
from vendor_layers.mesh import collectives
from vendor_layers.ops.arguments import zeros_from
from vendor_layers.paddle_internals import layers as paddle_layers
from vendor_layers.paddle_internals.groups import Group
from vendor_layers.paddle_internals.tracing import untraced
from vendor_layers.parallel.tensor.ids import check_ids
from vendor_layers.tensors import deferred
from vendor_layers.tensors.kinds import cast, require_local, widened


class VocabParallelEmbedding(ParallelLayer, paddle_layers.VocabParallelEmbedding):
    """Replicated ids in, replicated vectors out. Any vocabulary size works, unpadded."""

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
        self._team.note_layer(shard)
        self.num_embeddings = self.origin_num_embeddings = rows
        self.vocab_start_index, self.vocab_end_index = shard.ranges[0]
        self._size = list(shard.shape)
        self._weight_attr = weight_attr
        self.weight = self._new_parameter(layout, weight_attr)

    @untraced
    def forward(self, x: Tensor) -> Tensor:
        spoiler = None
        if paddle.in_dynamic_mode():
            if self.is_mp or not x.is_dist():
                require_local("VocabParallelEmbedding", x)
            is_training = self.training and paddle.is_grad_enabled() and not x.is_dist()
            is_training &= not self.weight.stop_gradient or deferred.has_settled()
            spoiler = check_ids(x, self.num_embeddings, "token id", is_training=is_training)
        if spoiler is None:
            return self._look_up(x)
        vectors = self._look_up(x * (spoiler == 0).astype(x.dtype))
        return vectors + cast(spoiler.unsqueeze(-1), vectors.dtype)

    def _look_up(self, x: Tensor) -> Tensor:
        if not self.is_mp:
            self._check_alone()
            return nn.functional.embedding(x, self.weight)
        comm = self._team.comm
        rows, width = self._size
        if rows == 0 or 0 in x.shape:
            # Nothing to look up, but the weight stays in the graph, as on the other ranks.
            vectors = zeros_from([*x.shape, width], self.weight)
        else:
            local = x - self.vocab_start_index
            mine = (local >= 0) & (local < rows)
            vectors = nn.functional.embedding(local * mine.astype(local.dtype), self.weight)
            wide = widened(vectors)  # not every device has a 16-bit `where`
            wide = paddle.where(mine.unsqueeze(-1), wide, paddle.zeros_like(wide))
            vectors = cast(wide, vectors.dtype)
        return collectives.reduce_from(vectors, comm)
