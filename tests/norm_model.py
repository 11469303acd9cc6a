"""A model with norms on shares of the tokens and of the heads."""

from paddle import nn
from support import draw, fill

import vendor_layers as vl
from vendor_layers import mpu, ops

SHAPES = {
    "first.weight": (8,),
    "up.weight": (8, 16),
    "head_norm.weight": (4,),
    "down.weight": (16, 8),
    "down.bias": (8,),
    "last.weight": (8,),
    "up_a.weight": (8, 2),
    "up_b.weight": (2, 16),
    "down_a.weight": (16, 2),
    "down_b.weight": (2, 8),
}


WEIGHTS = {name: draw(*shape, seed=n) / 2 for n, (name, shape) in enumerate(SHAPES.items())}


class Model(nn.Layer):
    """Norm, column, per-head norm, row, norm. Both linear layers have a rank-2 adapter."""

    def __init__(self, sequence_parallel=True):
        super().__init__()
        self.sequence_parallel = sequence_parallel
        kind = "Sequence" * sequence_parallel
        column, row = (getattr(vl, f"{side}{kind}ParallelLinear") for side in ("Column", "Row"))
        self.first = ops.RMSNorm(8, sequence_parallel=sequence_parallel)
        self.up = column(8, 16, gather_output=False, granularity=4)
        self.up_a = vl.Linear(8, 2, bias_attr=False)
        self.up_b = column(2, 16, gather_output=False, granularity=4)
        self.head_norm = ops.RMSNorm(4, sequence_parallel=True)
        self.down = row(16, 8, input_is_parallel=True, granularity=4)
        self.down_a = row(16, 2, has_bias=False, input_is_parallel=True, granularity=4)
        self.down_b = vl.Linear(2, 8, bias_attr=False)
        self.last = ops.RMSNorm(8, sequence_parallel=sequence_parallel)
        if sequence_parallel:
            mpu.mark_partial_gradient(self.up_a, self.down_b)
        for name, parameter in self.named_parameters():
            fill(parameter, WEIGHTS[name])

    def forward(self, x):
        if self.sequence_parallel:
            x = mpu.scatter_to_sequence_parallel_region(x)
        x = self.first(x)
        x = self.up(x) + self.up_b(self.up_a(x))
        x = self.head_norm(x.reshape([0, 0, -1, 4])).flatten(2)
        x = self.last(self.down(x) + self.down_b(self.down_a(x)))
        return mpu.gather_from_sequence_parallel_region(x, False) if self.sequence_parallel else x
