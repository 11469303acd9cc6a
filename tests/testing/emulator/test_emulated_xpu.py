"""The emulated XPU: its build of Paddle, its rules, and the stand-in for paddle_xpu."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
import ranks
from emulated_support import (
    assert_close,
    assert_differentiates,
    assert_parallel_linear,
    new_world_group,
    shard,
    tensor,
    values,
)
from paddle import _C_ops
from support import variables

from vendor_layers.errors import FallbackError
from vendor_layers.paddle_internals.operators import kernel_dtypes

paddle_xpu = ranks.stand_in("paddle_xpu")
nn = ranks.stand_in("paddle_xpu.layers.nn")
paddle_xpu_nn = ranks.stand_in("paddle_xpu_nn")
pytestmark = pytest.mark.ranks(2, emulate="xpu", devices=[2, 3], env={"XPU_BLACK_LIST": "cos"})


def test_paddle_answers_as_an_xpu_build():
    x, group = paddle.ones([2]), dist.get_group()
    assert paddle.is_compiled_with_xpu() and not paddle.device.get_all_custom_device_type()
    assert paddle.get_device() == f"xpu:{2 + dist.get_rank()}"
    assert x.place.is_xpu_place() and x.place.xpu_device_id() == 2 + dist.get_rank()
    assert x.cpu().to("xpu").place._equals(paddle.XPUPlace(2 + dist.get_rank()))
    assert group.backend == "BKCL" and not hasattr(group.process_group, "get_comm_name")


def test_float32_products_are_tf32_unless_the_vendors_variables_are_set():
    odd, one = 1 + 2.0**-12, paddle.ones([1, 1])
    x = paddle.full([1, 1], odd)
    value = paddle.full([1, 1, 1, 8], odd)

    def results():
        weight = paddle.to_tensor([[1.0]], stop_gradient=False)
        (x @ weight).backward(one)
        attended = _C_ops.flash_attn(value, value, value, None, None, 0.0, False, False, False, "")
        return (x @ one).item(), weight.grad.item(), attended[0].max().item()

    assert results() == (1, 1, 1) and x.item() == odd
    assert paddle.incubate.nn.functional.fused_matmul_bias(one, one, x[0]).item() == 1 + odd
    with variables(XPU_PADDLE_FC_FLOAT="0"):  # Paddle asks only whether it is set
        assert results() == (odd, odd, 1)
    with variables(XPU_PADDLE_FA_TGEMM_FLOAT="1"):
        assert results() == (1, 1, odd)


def test_the_black_list_takes_a_kernel_off_the_chip():
    assert kernel_dtypes("sin", "xpu") and not kernel_dtypes("cos", "xpu")
    with variables(VENDOR_LAYERS_STRICT="1"), pytest.raises(FallbackError, match="cos in float32"):
        paddle.cos(paddle.ones([1]))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_indexing_by_tensors_whose_kernels_count_bytes(dtype):
    table, ids = values(6, 4), np.array([[5, 0, 3, 0]])
    given, expected = tensor(table, dtype, grad=True), table.copy()
    picked = given[:, 1:][paddle.to_tensor(ids)]
    assert_close(picked, table[:, 1:][ids], dtype)
    picked.sum().backward()
    assert_close(given.grad, np.outer(np.bincount(ids[0]), [0, 1, 1, 1]), dtype)
    changed, patch = given.clone(), tensor(values(2, 2), dtype, grad=True)
    changed[paddle.to_tensor([4, 1]), 2:] = patch
    changed[paddle.to_tensor([0, 2])] = 7
    expected[[4, 1], 2:], expected[[0, 2]] = values(2, 2), 7
    assert_close(changed, expected, dtype)
    changed.backward(given.detach())
    assert_close(patch.grad, table[[4, 1], 2:], dtype)


def test_paddles_kernels_that_communicate_use_the_devices_group():
    group = new_world_group()
    dist.all_reduce(paddle.ones([1]), group=group)  # which connects it
    assert _C_ops.mp_allreduce_sum(paddle.ones([2]), group.id).tolist() == [2, 2]


def test_bkcl_runs_on_the_compute_stream_and_batches_transfers():
    x, peer = paddle.ones([2]), 1 - dist.get_rank()
    dist.all_reduce(x, sync_op=False)
    assert (x + 1).tolist() == [3, 3]  # with no wait
    mine, theirs = x * dist.get_rank(), paddle.zeros([2])
    dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, mine, peer), dist.P2POp(dist.irecv, theirs, peer)]
    )
    assert theirs.tolist() == [2 * peer] * 2


def test_the_fused_kernels_keep_their_sources_limits():
    half, wide = paddle.ones([1, 2, 1, 8], "float16"), paddle.ones([1, 2, 1, 8])
    rows, index = paddle.ones([2, 2]), paddle.full([2, 2], 2, "int32")
    offsets, plain = paddle.to_tensor([2], "int32"), (0.0, False, False, False, "")
    trained = tensor(np.ones([1, 2, 1, 8]), grad=True)

    def flash(query, key, mask=None):
        return _C_ops.flash_attn(query, key, key, None, mask, *plain)[0]

    beyond = {
        "multi_precision to be false": lambda: _C_ops.fused_linear_param_grad_add(
            half[0, :, 0], half[0, :, 0], paddle.ones([8, 8]), None, True, False
        ),
        "a mask of the queries' dtype": lambda: flash(
            half, half, paddle.ones([1, 1, 2, 2], "bool")
        ),
        "all to want a gradient": lambda: flash(trained, wide).sum().backward(),
        "offsets from 0": lambda: _C_ops.flash_attn_unpadded(
            *[wide[0]] * 3, offsets, offsets, None, None, 2, 2, 1.0, *plain
        ),
        "a scale of one dtype": lambda: _C_ops.fused_rms_norm_ext(half, wide[0, 0, 0], 1e-6),
        "tables of the input's dtype": lambda: _C_ops.fused_rotary_position_embedding(
            half, None, None, wide, wide, None, False, False, 1e4
        ),
        "an int32 index": lambda: _C_ops.moe_combine(rows, rows, index.astype("int64")),
    }
    for rule, call in beyond.items():
        with pytest.raises(ValueError, match=rule):
            call()
    for call in (
        lambda: flash(wide, wide, paddle.zeros([1, 1, 1, 2])),
        lambda: _C_ops.moe_combine(rows, rows, index),
    ):
        with pytest.warns(RuntimeWarning, match="unwritten memory"):
            assert call().isnan().all()


def test_layers_match_the_dense_one():
    assert_parallel_linear(nn.Linear(8, 12), None, None, None)
    for whole, axis in ((True, None), (False, 2)):
        column = nn.ColumnParallelLinear(
            8, 12, has_bias=True, gather_output=whole, fuse_matmul_bias=whole
        )
        assert_parallel_linear(column, 1, None, axis)
        row = nn.RowParallelLinear(8, 12, input_is_parallel=not whole)
        assert_parallel_linear(row, 0, axis, None)
    assert (paddle_xpu.calls["Linear"], paddle_xpu.calls["RowParallelLinear"]) == (1, 2)


def test_sequence_layers_match_the_dense_one():
    layers = nn.sequence_parallel
    assert not hasattr(layers, "ColumnSequenceParallelLinear")
    column = layers.XPUColumnSequenceParallelLinear(8, 12, has_bias=True, gather_output=False)
    assert_parallel_linear(column, 1, 0, 2)
    row = layers.XPURowSequenceParallelLinear(8, 12, input_is_parallel=True)
    assert_parallel_linear(row, 0, 2, 0)


def test_constructors_keep_paddles_limits():
    with pytest.raises(AssertionError, match="divisible"):
        nn.ColumnParallelLinear(8, 13)
    with pytest.raises(TypeError, match="granularity"):
        nn.RowParallelLinear(8, 12, granularity=2)


def test_parallel_matmul():
    x, table, grad = values(3, 8), values(12, 8), values(3, 12)
    given, weight = tensor(x, grad=True), tensor(shard(table, 0), grad=True)
    weight.is_distributed = True
    logits = nn.parallel_matmul()(given, weight, transpose_y=True, tensor_parallel_output=False)
    logits.backward(tensor(grad))
    assert_close(logits, x @ table.T)
    assert_close(given.grad, grad @ table)
    assert_close(weight.grad, shard(grad.T @ x, 0))


def test_xpu_rms_norm():
    assert_differentiates(
        lambda x, weight: paddle_xpu_nn.xpu_rms_norm(x, weight, 1e-6)[0],
        lambda x, weight: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight,
        [values(3, 8), values(8)],
        "float32",
    )
    assert paddle_xpu.calls["xpu_rms_norm"] == 1
