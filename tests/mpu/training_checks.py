"""The main script of these launches, and the example Llama against one process."""

import itertools
import json
import os
import sys
import warnings

import dense_comparison_checks
import interface_checks
import numpy as np
import paddle
import ranks
import reducer_checks
from llama import Config, Llama
from support import from_all

from vendor_layers import mpu
from vendor_layers.errors import FallbackWarning

STEPS = 20


def losses(**options):
    """An odd vocabulary, two key-value heads, and a number of tokens that 3 and 4 do not divide."""
    mpu.model_parallel_manual_seed(0)
    model = Llama(Config(61, 32, 50, **options))
    optimizer = paddle.optimizer.AdamW(3e-3, parameters=model.parameters())
    reducer, found = mpu.GradientReducer(model), []
    rows = np.random.default_rng(0).integers(0, 61, (2, 12))
    for step in range(STEPS):
        mine = np.split(np.roll(rows, step, 1), mpu.get_data_parallel_world_size())
        ids = paddle.to_tensor(mine[mpu.get_data_parallel_rank()])
        loss = model(ids[:, :-1], ids[:, 1:])
        loss.backward()
        reducer.step(optimizer, max_norm=0.5)
        assert reducer.grad_norm > 0.5
        optimizer.clear_grad()
        found.append(float(loss))
    return np.mean(from_all(found, mpu.get_data_parallel_group()), 0).tolist()


def check_twenty_clipped_adamw_steps_match_one_process():
    expected = json.loads(os.environ["ONE_PROCESS_LOSSES"])
    assert expected[-1] < expected[0] - 0.5
    for sequence_parallel, recompute in itertools.product((False, True), repeat=2):
        found = losses(sequence_parallel=sequence_parallel, recompute=recompute)
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


if __name__ == "__main__":
    warnings.simplefilter("ignore", FallbackWarning)
    mpu.initialize_model_parallel(int(sys.argv[1]))
    if paddle.distributed.get_world_size() == 1:
        print(json.dumps(losses()))
    else:
        modules = interface_checks, dense_comparison_checks, reducer_checks
        ranks.main(globals(), *map(vars, modules))
