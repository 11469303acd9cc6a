"""An output head that multiplies by an embedding's table."""

from __future__ import annotations

from paddle import Tensor, nn

from vendor_layers.parallel.tensor.functional import parallel_matmul


class TiedHead(nn.Layer):
    """What `parallelize` makes of a layer that holds that table as its `weight`."""

    def __init__(self, gather_output: bool, sequence_parallel: bool) -> None:
        super().__init__()
        self.gather_output, self.sequence_parallel = gather_output, sequence_parallel

    def forward(self, x: Tensor) -> Tensor:
        return parallel_matmul(
            x,
            self.weight,
            transpose_y=True,
            tensor_parallel_output=not self.gather_output,
            bias=getattr(self, "bias", None),
            sequence_parallel=self.sequence_parallel,
        )
