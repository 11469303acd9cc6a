"""The base of the layers whose parameters may be split over other axes than the tensor axis."""

from __future__ import annotations

from typing import Any

from paddle import nn

from vendor_layers.errors import UnsupportedError
from vendor_layers.mesh.records import record_of
from vendor_layers.resolver import resolve
from vendor_layers.training import guards


class MeshLayer(nn.Layer):
    """`has_linear_weight` tells checkpoints that `weight` is `[in, out]`."""

    has_linear_weight = False

    def __init__(self) -> None:
        resolve()  # first, since it may move Paddle to another device
        super().__init__()
        guards.install()

    def sharded_state_dict(self, structured_name_prefix: str = "") -> dict[str, Any]:
        if any(record_of(parameter).real_splits for parameter in self.parameters()):
            raise UnsupportedError(
                f"Paddle would take this rank's shards of {type(self).__name__} for whole "
                "tensors. Save with vendor_layers.checkpoint.save."
            )
        return super().sharded_state_dict(structured_name_prefix)
