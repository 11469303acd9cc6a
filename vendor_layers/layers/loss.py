"""Paddle's interface to the vocabulary-parallel loss."""

from __future__ import annotations

from paddle import Tensor

from vendor_layers.layers.base import ParallelLayer, missed_tensor_group
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.mesh.propagation import is_split
from vendor_layers.paddle_internals import layers as paddle_layers
from vendor_layers.paddle_internals.groups import Group
from vendor_layers.paddle_internals.tracing import untraced
from vendor_layers.parallel.tensor.loss import cross_entropy


class ParallelCrossEntropy(ParallelLayer, paddle_layers.ParallelCrossEntropy):
    """Logits split along the vocabulary in; each token's loss out, as `[..., 1]` like Paddle's."""

    def __init__(
        self,
        mp_group: Group | None = None,
        name: str | None = None,
        ignore_index: int = -100,
        *,
        label_smoothing: float = 0.0,
    ) -> None:
        self._join(mp_group, name)
        self.name = name
        self.ignore_index = ignore_index
        self.label_smoothing = label_smoothing

    @untraced
    def forward(self, input: Tensor, label: Tensor) -> Tensor:
        peers = self._peers
        if missed_tensor_group(peers) and is_split(
            input, ParallelGroup()
        ):  # it has no weight to split
            peers = ParallelGroup()
        loss = cross_entropy(peers, input, label, self.label_smoothing, self.ignore_index)
        return loss.unsqueeze(-1)
