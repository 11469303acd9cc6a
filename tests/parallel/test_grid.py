"""The 2-D layers, against Paddle's own dense operators in float64."""

import numpy as np
import paddle
import pytest
from axes import assert_close, calls, draw, leaf
from meshes import FOUR, FOUR_NPUS, THREE, named, use_mesh
from paddle import nn
from paddle.nn import functional

import vendor_layers as vl
from vendor_layers import mpu, ops
from vendor_layers.errors import UsageError
from vendor_layers.mesh.axes import at_degree_one
from vendor_layers.mesh.collectives import take_shards
from vendor_layers.mesh.records import record_of


class Block(nn.Layer):
    def __init__(self, hidden, inner):
        super().__init__()
        self.first = vl.LayerNorm2D(hidden)
        self.up = vl.ColumnParallelLinear2D(hidden, 2 * inner, None, True, output_sizes=[inner] * 2)
        self.down = vl.RowParallelLinear2D(inner, hidden, has_bias=True)
        self.last = vl.RMSNorm2D(hidden)

    def forward(self, x):
        x = mpu.scatter_to_2d_parallel_region(x)
        x = x + self.down(ops.swiglu(self.up(self.first(x))))
        return mpu.gather_from_2d_parallel_region(self.last(x))


def dense(x, w):
    normed = functional.layer_norm(x, x.shape[-1], w["first.weight"], w["first.bias"])
    gate, up = paddle.chunk(normed @ w["up.weight"] + w["up.bias"], 2, axis=-1)
    x = x + (functional.silu(gate) * up) @ w["down.weight"] + w["down.bias"]
    return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6) * w["last.weight"]


def own_shard(whole, parameter):
    shards = [split.shard for split in record_of(parameter).splits]
    return take_shards(paddle.to_tensor(whole, "float32"), shards).numpy()


def compare(length, hidden, inner):
    def build():
        mpu.model_parallel_manual_seed(1)
        return Block(hidden, inner)

    block = build()
    with at_degree_one():
        start = {name: p.numpy() for name, p in build().named_parameters()}
    for name, parameter in block.named_parameters():
        np.testing.assert_array_equal(parameter.numpy(), own_shard(start[name], parameter))
        if parameter.ndim == 1:  # a constant would hide faults
            start[name] = draw(*start[name].shape, seed=len(name))
            parameter.set_value(own_shard(start[name], parameter))
    x, grad, device = draw(length, 2, hidden), draw(length, 2, hidden, seed=1), paddle.get_device()

    paddle.set_device("cpu")
    weights, whole = {name: leaf(w, "float64") for name, w in start.items()}, leaf(x, "float64")
    (wanted := dense(whole, weights)).backward(paddle.to_tensor(grad))
    grads = {name: weight.grad.numpy() for name, weight in weights.items()}
    paddle.set_device(device)

    reducer, mine = mpu.GradientReducer(block), leaf(x)
    (out := block(mine)).backward(paddle.to_tensor(grad, "float32"))
    norm = np.sqrt(sum((values**2).sum() for values in grads.values()))
    assert reducer.clip_grad_norm(1e9) == pytest.approx(norm, rel=1e-5)
    assert_close(out, wanted.numpy())
    assert_close(mine.grad, whole.grad.numpy())
    for name, parameter in block.named_parameters():
        assert_close(parameter.grad, own_shard(grads[name], parameter))
    return block


def test_on_one_rank():
    compare(3, 7, 5)


@FOUR
@FOUR_NPUS
@pytest.mark.parametrize("mesh", [{"x": 2, "y": 2}, {"x": 4}, {"y": 2}], ids=named)
def test_even_and_uneven_sizes(mesh):
    use_mesh(**mesh)
    block = compare(8, 8, 4)
    assert block.up.weight.shape == [8 // mesh.get("y", 1), 8 // mesh.get("x", 1)]
    compare(7, 9, 5)


@FOUR
def test_fewer_tokens_than_ranks():
    use_mesh(x=2, y=2)
    compare(1, 9, 5)


@FOUR_NPUS
def test_fused_collectives_run_where_they_accept_the_call():
    use_mesh(x=2, y=2)
    layer, x = vl.ColumnParallelLinear2D(1024, 1024), paddle.randn([4, 512]).astype("float16")
    layer.to(dtype="float16")
    x.stop_gradient = False
    before = [calls("all_gather_matmul"), calls("matmul_reduce_scatter")]
    (out := layer(x)).backward(paddle.ones_like(out))
    assert [calls("all_gather_matmul"), calls("matmul_reduce_scatter")] == [n + 1 for n in before]
    rows = mpu.gather_from_sequence_parallel_region(x.astype("float32"), group=mpu.get_tp_x_group())
    partial = rows @ layer.weight.astype("float32")
    wanted = mpu.reduce_scatter_to_sequence_parallel_region(partial, mpu.get_tp_y_group())
    assert_close(out.astype("float32"), wanted.numpy(), 3e-3)


@THREE
def test_refusals():
    use_mesh(x=3)
    with pytest.raises(UsageError, match="tp_x of at most 2"):
        vl.RowParallelLinear2D(8, 6, granularity=4)
    use_mesh(y=3)
    with pytest.raises(UsageError, match="scatter_to_2d_parallel_region"):
        vl.LayerNorm2D(6)(paddle.ones([2, 6]))
