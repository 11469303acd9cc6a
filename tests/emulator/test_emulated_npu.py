"""The stand-in for Ascend's operators, and failing peers."""

import time

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
import ranks
from emulated_support import (
    assert_close,
    assert_differentiates,
    shard,
    tensor,
    tensor_group,
    values,
)

npu = ranks.stand_in("paddle_custom_device.npu")
pytestmark = pytest.mark.ranks(2, emulate="npu", devices=[2, 3])

HALVES = ("float16", "bfloat16")
FAILURES = (RuntimeError, OSError)


def comm_name(group):
    return group.process_group.get_comm_name(dist.ParallelEnv().device_id)


def test_comm_name_takes_the_device_id():
    before = npu.calls["get_comm_name"]
    assert comm_name(tensor_group()) == comm_name(tensor_group())
    assert npu.calls["get_comm_name"] == before + 2
    with pytest.raises(Exception, match="is not supported"):
        tensor_group().process_group.get_comm_name(tensor_group().rank)


def test_mc2_matches_numpy_and_has_no_gradient():
    name, size = comm_name(tensor_group()), tensor_group().nranks
    x, weight, bias = values(8, 256 * size), values(256 * size, 6), values(6)
    for dtype in HALVES:
        rows, whole = tensor(shard(x, 0), dtype, grad=True), tensor(weight, dtype, grad=True)
        product, gathered = npu.fused_allgather_mm(rows, whole, None, name, size, 0, True, 0)
        assert_close(product, x @ weight, dtype)
        assert_close(gathered, x, dtype)
        _, unwritten = npu.fused_allgather_mm(rows, whole, None, name, size, 0, False, 0)
        assert np.isnan(unwritten.astype("float32").item())
        parts = tensor(shard(x, 1), dtype, grad=True), tensor(shard(weight, 0), dtype, grad=True)
        scattered = npu.fused_mm_reduce_scatter(*parts, None, name, size, "sum", 0)
        assert_close(scattered, shard(x @ weight, 0), dtype)
        reduced = npu.fused_mm_allreduce(*parts, tensor(bias, dtype), name, "sum", 0)
        assert_close(reduced, x @ weight + size * bias, dtype)
        assert all(output.stop_gradient for output in (product, gathered, scattered, reduced))
    assert (npu.calls["fused_allgather_mm"], npu.calls["fused_mm_allreduce"]) == (4, 2)


def test_mc2_refuses_what_the_vendor_refuses():
    def ones(*shape):
        return paddle.ones(shape, "float16")

    group = tensor_group()
    valid = {"x1": ones(8, 256), "x2": ones(256, 6), "bias": None, "hcom": comm_name(group)}
    valid |= {"world_size": group.nranks, "reduce_op": "sum", "comm_turn": 0}
    npu.fused_mm_reduce_scatter(**valid)
    refusals = {
        "2-D": {"x1": ones(8, 1, 256)},
        "one dtype": {"x1": paddle.ones([8, 256]), "x2": paddle.ones([256, 6])},
        "256 <= k": {"x1": ones(8, 255), "x2": ones(255, 6)},
        "must divide": {"x1": ones(7, 256)},
        "no bias": {"bias": ones(6)},
        "names no communicator": {"hcom": "other"},
        "share one communicator": {"hcom": comm_name(new_world_group()), "world_size": world()},
        "world_size is 8": {"world_size": 8},
        "Move it to the NPU": {"x1": ones(8, 256).cpu()},
    }
    for message, change in refusals.items():
        with pytest.raises(ValueError, match=message), paddle.amp.auto_cast():
            npu.fused_mm_reduce_scatter(**valid | change)


def test_rms_norm():
    def reference(x, gamma):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gamma

    x, gamma = values(2, 3, 8), values(8)
    for dtype in ("float32", *HALVES):
        assert_differentiates(
            lambda x, gamma: npu.rms_norm_npu(x, gamma, 1e-6)[0], reference, [x, gamma], dtype
        )
    given = tensor(x, grad=True)
    assert paddle.grad(npu.rms_norm_npu(given, tensor(gamma, grad=True), 1e-6)[0], given)
    half = tensor(gamma, "float16", grad=True)
    y, rstd = paddle.base.core.eager._run_custom_op("rms_norm_npu", tensor(x), half, 1e-6)
    y.sum().backward()
    assert_close(y, reference(x, gamma), "float16")
    assert_close(rstd, 1 / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6))
    assert_close(half.grad.astype("float16"), reference(x, 1).sum((0, 1)), "float16")


def test_rope_differentiates_only_the_query():
    cos, sin = values(1, 3, 1, 64), values(1, 3, 1, 64, seed=1)
    tables = tensor(cos, "float16", grad=True), tensor(sin, "float16", grad=True)
    assert_differentiates(
        lambda q: npu.fused_rope(q, *tables),
        lambda q: q * cos + np.concatenate([-q[..., 32:], q[..., :32]], -1) * sin,
        [values(2, 3, 2, 64)],
        "float16",
    )
    assert tables[0].grad is None and tables[1].grad is None
    with pytest.raises(ValueError, match="multiple of 64"):
        npu.fused_rope(*(paddle.ones([1, 3, 1, 32]) for _ in range(3)))


def test_attention():
    future = np.triu(np.ones((5, 5), bool), 1)

    def reference(q, k, v):
        scores = np.einsum("bsnd,btnd->bnst", q, k.repeat(2, 2)) / np.sqrt(8)
        weights = np.where(future, 0, np.exp(scores))
        weights /= weights.sum(-1, keepdims=True)
        return np.einsum("bnst,btnd->bsnd", weights, v.repeat(2, 2))

    def attend(mask, causal, triangle):
        rest = (None, mask, [], [], 0.0, causal, False, False, triangle, False)
        return lambda *qkv: npu.flash_attention_npu(*qkv, *rest)[0]

    arrays = [values(2, 5, 4, 8), values(2, 5, 2, 8), values(2, 5, 2, 8, seed=1)]
    mask = tensor(future, "bool")
    for options in ((mask, False, False), (~mask, True, False), (None, False, True)):
        assert_differentiates(attend(*options), reference, arrays, "float16")
    with pytest.raises(ValueError, match="one dtype"):
        attend(None, True, False)(*map(tensor, arrays))


def world():
    return dist.get_world_size()


def new_world_group():
    group = dist.new_group(list(range(world())))
    dist.barrier(group)
    return group


def test_ranks_that_disagree_fail():
    group = new_world_group()
    with pytest.raises(FAILURES, match=r"must make the same calls|exited or failed"):
        dist.all_reduce(paddle.ones([2 + dist.get_rank()]), group=group)
    with pytest.raises(FAILURES, match="cannot be used again"):
        dist.all_reduce(paddle.ones([2]), group=group)


def test_a_stalled_peer_times_out_without_spinning():
    group = new_world_group()
    if dist.get_rank() == 0:
        busy = time.thread_time()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("VENDOR_LAYERS_TIMEOUT", "0.5")
            with pytest.raises(FAILURES, match=r"waited 0\.5 s for rank"):
                dist.all_reduce(paddle.ones([2]), group=group)
        assert time.thread_time() - busy < 0.25
    dist.barrier()
