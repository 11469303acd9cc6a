"""The base of the layers whose parameters may be split over other axes than the tensor axis."""

from __future__ import annotations

from typing import Any

from paddle import nn

from vendor_layers.errors import UnsupportedError
from vendor_layers.layers.base import built_too_early, missed_tensor_group
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.mesh.records import record_of
from vendor_layers.parallel.tensor.quantized_weight import encoding_of
from vendor_layers.resolver import resolve
from vendor_layers.training import optimizer_patches


class MeshLayer(nn.Layer):
    """`has_linear_weight` tells checkpoints that `weight` is `[in, out]`."""

    has_linear_weight = False

    def __init__(self) -> None:
        resolve()  # first, since it may move Paddle to another device
        super().__init__()
        self._tensor_peers = ParallelGroup()
        optimizer_patches.install()

    def _refuse_if_built_early(self) -> None:
        if missed_tensor_group(self._tensor_peers):
            raise built_too_early(self)

    def sharded_state_dict(self, structured_name_prefix: str = "") -> dict[str, Any]:
        if any(record_of(parameter).real_splits for parameter in self.parameters()):
            raise UnsupportedError(
                f"Paddle would take this rank's shards of {type(self).__name__} for whole "
                "tensors. Save with vendor_layers.checkpoint.save."
            )
        if any(map(encoding_of, self.parameters())):
            raise UnsupportedError(
                f"{type(self).__name__} is quantised. Save with vendor_layers.checkpoint.save."
            )
        return super().sharded_state_dict(structured_name_prefix)
