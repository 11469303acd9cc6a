"""Ranks draw different masks exactly where they hold different values."""

import numpy as np
import paddle
import pytest
from meshes import FOUR, ME, NPU, TWO, WORLD, use
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from paddle.nn import functional
from support import close, draw, from_all, tensor

import vendor_layers as vl
from vendor_layers import mpu, ops

pytestmark = [TWO, NPU]


def kinds(x):
    """How many different masks the ranks have, from their first values."""
    mask = (x.numpy().ravel()[:200] == x.numpy().ravel()[0]).tobytes()
    return len(set(from_all(mask, paddle.distributed.get_group(0))))


def attended(x):
    heads, value = (
        x.reshape([1, -1, 1, 2]),
        paddle.eye(x.size // 2).reshape([1, x.size // 2, 1, -1]),
    )
    return (ops.attention(heads * 1e-3, heads, value, dropout=0.5) == 0).astype("float32")


DROPOUTS = {
    "layer": nn.Dropout(0.5),
    "keywords": lambda x: functional.dropout(x=x, p=0.5),
    "channels": lambda x: functional.dropout2d(x.reshape([1, -1, 1, 1]), 0.5),
    "alpha": lambda x: functional.alpha_dropout(x, 0.5),
    "attention": attended,
}


@pytest.mark.parametrize("name", DROPOUTS)
@pytest.mark.parametrize("mesh", [{}, {"sep": 2}, {"sharding": 2}, {"pp": 2}], ids=str)
def test_ranks_with_other_data_draw_other_masks_from_one_seed(mesh, name):
    use(**mesh)
    paddle.seed(0)
    first = DROPOUTS[name](paddle.ones([4, 64]))
    assert kinds(first) == 2
    assert kinds(paddle.rand([200]).round()) == 1, "other draws, such as weights, stay alike"
    paddle.seed(0)
    close(DROPOUTS[name](paddle.ones([4, 64])), first.numpy(), 0)


@TWO
@NPU
@FOUR
@pytest.mark.parametrize("has_graph", [False, True])
def test_tensor_ranks_draw_alike_on_whole_tensors_only(has_graph):
    use(mp=2)
    mpu.model_parallel_manual_seed(0)
    up = vl.ColumnParallelLinear(4, 403, gather_output=False)  # uneven, and so are the draws
    down, x = vl.RowParallelLinear(403, 256, input_is_parallel=True), tensor(draw(2, 4), False)

    def dropped(x):
        return (functional.dropout(x.exp(), 0.5) == 0).astype("float32")

    with paddle.set_grad_enabled(has_graph):
        features = up(x)
        assert kinds(dropped(features)) == WORLD
        assert kinds(attended(features[:1, :40])) == WORLD
        assert kinds(dropped(out := down(features))) == WORLD // 2
        assert kinds(dropped(mpu.scatter_to_sequence_parallel_region(out))) == WORLD
        assert kinds(dropped(tensor(draw(256), False))) == WORLD // 2
        with mpu.get_rng_tracker().fork():
            assert kinds(dropped(paddle.ones([256]))) == WORLD


@pytest.mark.parametrize("again", [mpu.checkpoint, recompute], ids=["ours", "Paddle's"])
def test_recompute_draws_the_same_masks(again):
    use(mp=2)
    up = vl.ColumnSequenceParallelLinear(4, 8, gather_output=False)
    down = vl.RowSequenceParallelLinear(8, 4, input_is_parallel=True)
    block, found = nn.Sequential(nn.Dropout(0.5), up, nn.Dropout(0.5), down), []
    for call in (lambda layer, x: layer(x), again):
        paddle.seed(0)
        x = tensor(draw(6, 4))
        call(block, mpu.scatter_to_sequence_parallel_region(x)).square().sum().backward()
        found.append(x.grad.numpy())
    assert np.any(found[0])
    close(*found)


def test_tensor_replicas_draw_alike_however_they_were_seeded():
    use(mp=2)
    out = vl.ColumnParallelLinear(4, 256)(tensor(draw(1, 4)))
    paddle.seed(ME)
    assert kinds((functional.dropout(out.exp(), 0.5) == 0).astype("float32")) == 1


@TWO
def test_data_ranks_draw_other_masks_in_a_static_graph_and_in_a_recurrent_layer():
    use()
    paddle.seed(0)
    static = paddle.jit.to_static(nn.Sequential(nn.Dropout(0.5)), full_graph=True)
    assert kinds(static(paddle.ones([256]))) == 2
    out = nn.GRU(4, 16, num_layers=2, dropout=0.5)(paddle.ones([1, 3, 4]))[0]
    assert len(set(from_all(out.numpy().tobytes(), paddle.distributed.get_group(0)))) == 2


def test_a_context_rank_without_heads_stays_in_step():
    use(sep=2)
    paddle.seed(0)
    x = tensor(draw(1, 3, 1, 2, seed=ME))
    ops.attention(x, x, x, dropout=0.5, group=mpu.get_context_parallel_group())
    assert kinds(paddle.rand([200]).round()) == 1
