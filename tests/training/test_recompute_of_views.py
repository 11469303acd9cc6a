"""Paddle's non-reentrant recompute keeps a saved tensor's memory, and not its strides."""

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

import vendor_layers as vl

VIEWS = {
    "transposed": lambda x: x[..., :4].contiguous().transpose([1, 0, 2]),
    "sliced": lambda x: x[..., 2:6],
    "offset": lambda x: x[..., :4].contiguous()[1:],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_linear_layer_gets_the_gradient_of_the_view(view):
    layer = vl.Linear(4, 6)
    x = paddle.to_tensor(np.random.default_rng(0).normal(size=(3, 5, 8)), "float32")
    x.stop_gradient = False
    out = recompute(lambda x: layer(view(x * 2)), x, use_reentrant=False)
    out.square().sum().backward()
    rows, gradient = view(x * 2).numpy().reshape(-1, 4), 2 * out.numpy().reshape(-1, 6)
    np.testing.assert_allclose(layer.weight.grad.numpy(), rows.T @ gradient, atol=1e-3)


def test_attention_and_rotary_on_slices_of_a_fused_projection():
    rng = np.random.default_rng(0)
    values, table = rng.normal(size=(2, 5, 2, 12)), rng.normal(size=(1, 5, 1, 8))
    table = paddle.to_tensor(table, "float32")

    def attend(x):
        x = x * 2
        query = vl.ops.rotary_mul(x[..., :4], table[..., :4], table[..., 4:])
        return vl.ops.attention(query, x[..., 4:8], x[..., 8:], causal=True)

    plain, recomputed = (paddle.to_tensor(values, "float32", stop_gradient=False) for _ in range(2))
    attend(plain).square().sum().backward()
    recompute(attend, recomputed, use_reentrant=False).square().sum().backward()
    np.testing.assert_allclose(recomputed.grad.numpy(), plain.grad.numpy(), atol=1e-5)
