"""A Llama against one process."""

import itertools

import numpy as np
import paddle
import pytest
import ranks
from support import from_all
from tiny_llama import llama

from vendor_layers import mpu
from vendor_layers.mesh.axes import at_degree_one

pytestmark = ranks.MESHES

STEPS = 20


def losses(**options):
    """An odd vocabulary, two key-value heads, and a number of tokens that 3 and 4 do not divide."""
    mpu.model_parallel_manual_seed(0)
    model = llama(61, 32, 50, **options)
    optimizer = paddle.optimizer.AdamW(3e-3, parameters=model.parameters())
    reducer, found = mpu.GradientReducer(model), []
    rows = np.random.default_rng(0).integers(0, 61, (2, 11))
    for step in range(STEPS):
        mine = np.split(np.roll(rows, step, 1), mpu.get_data_parallel_world_size())
        ids = paddle.to_tensor(mine[mpu.get_data_parallel_rank()])
        loss = model(ids, ids)
        loss.backward()
        reducer.step(optimizer, max_norm=0.5)
        assert reducer.grad_norm > 0.5
        optimizer.clear_grad()
        found.append(float(loss))
    if mpu.get_data_parallel_world_size() == 1:
        return found
    return np.mean(from_all(found, mpu.get_data_parallel_group()), 0).tolist()


@pytest.mark.exhaustive(where="ranks2|tensor2")
def test_twenty_clipped_adamw_steps_match_one_process():
    with at_degree_one():
        expected = losses()
    assert expected[-1] < expected[0] - 0.5
    for sequence_parallel, recompute in itertools.product((False, True), repeat=2):
        found = losses(sequence_parallel=sequence_parallel, recompute=recompute)
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)
