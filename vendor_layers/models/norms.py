"""The decoder's norms. `add` gives the norm of a sum, and that sum."""

from __future__ import annotations

from paddle import Tensor, nn

from vendor_layers import ops
from vendor_layers.layers.grid import RMSNorm2D
from vendor_layers.layers.norm import RMSNorm
from vendor_layers.mesh.axes import TENSOR_Y
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.models.config import Config
from vendor_layers.ops.arguments import zeros_from
from vendor_layers.parallel.grid.functional import grid_normalised
from vendor_layers.tensors.dtypes import cast, widened


class PlainNorm(RMSNorm):
    def add(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        normed, _, total = ops.add_rms_norm(x, y, self.weight, self.epsilon)
        return normed, total


class _AddsFirst(nn.Layer):
    def add(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return self(total := x + y), total


class OffsetNorm(_AddsFirst, RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, widened(self.weight) + 1, self.epsilon)


class _GridNorm(_AddsFirst, RMSNorm2D):
    pass


class _OffsetGridNorm(_GridNorm):
    def _vector(self, value: float) -> Tensor:
        return super()._vector(value - 1)

    def forward(self, x: Tensor) -> Tensor:
        if 0 in x.shape:
            return zeros_from(x.shape, x, self.weight)
        peers = ParallelGroup(axis=TENSOR_Y)
        unit = grid_normalised(peers, widened(x), self.hidden_size, self.epsilon, centre=False)
        return cast(unit * (cast(self.weight, unit.dtype) + 1), x.dtype)


def whole(config: Config, width: int) -> nn.Layer:
    if config.norm_offset:
        return OffsetNorm(width, config.rms_norm_eps, nn.initializer.Constant(0.0))
    return PlainNorm(width, config.rms_norm_eps)


def on_the_grid(config: Config) -> nn.Layer:
    kind = _OffsetGridNorm if config.norm_offset else _GridNorm
    return kind(config.hidden_size, config.rms_norm_eps)
