"""Two data ranks: one all-reduce, and the reduction of 300 gradients."""

from __future__ import annotations

import functools
import json

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor, nn
from timing import best_seconds

from vendor_layers import mpu
from vendor_layers.mesh.parallel_group import ParallelGroup

# Spread evenly in the logarithm, from a small bias (256 B) to a 512 x 512 weight (1 MB).
SIZES = np.random.default_rng(0).permutation(np.geomspace(64, 512 * 512, 300)).astype(int).tolist()


class Parameters(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.all = nn.ParameterList([self.create_parameter([size]) for size in SIZES])

    def forward(self) -> Tensor:
        return paddle.add_n([parameter.sum() for parameter in self.all])


def main() -> None:
    mpu.initialize_model_parallel()
    group = mpu.get_data_parallel_group()
    comm, times = ParallelGroup(group).comm, {}
    barrier = functools.partial(comm.gather_integers, 0)
    for label, size, calls in (("4 KB", 2**12, 200), ("4 MB", 2**22, 20)):
        x = paddle.zeros([size // 4])
        functions = {
            f"ours {label}": functools.partial(comm.all_reduce, x, overwrite=True),
            f"gloo {label}": functools.partial(dist.all_reduce, x, group=group),
        }
        times |= best_seconds(functions, 10, calls=calls, together=barrier)

    plain, reduced, wrapped = Parameters(), Parameters(), paddle.DataParallel(Parameters())
    reducer = mpu.GradientReducer(reduced)

    @paddle.no_grad()
    def one_by_one() -> None:
        for parameter in plain.all:
            dist.all_reduce(parameter.grad.scale_(0.5), group=group)

    def step(model: nn.Layer, reduce: object = None) -> None:
        model().backward()
        if callable(reduce):
            reduce()
        model.clear_gradients()

    functions = {
        "backward": functools.partial(step, plain),
        "reducer": functools.partial(step, reduced, reducer.finish),
        "one by one": functools.partial(step, plain, one_by_one),
        "DataParallel": functools.partial(step, wrapped),
    }
    times |= best_seconds(functions, 15, together=barrier)
    print(json.dumps(times | {"megabytes": 4 * sum(SIZES) / 1e6}))


if __name__ == "__main__":
    main()
