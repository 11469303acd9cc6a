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
    new_world_group,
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
    npu.calls.clear()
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


def ones(*shape, dtype="float16"):
    return paddle.ones(shape, dtype)


def assert_unwritten(rule, operator, *arguments, **keywords):
    with pytest.warns(RuntimeWarning, match=f"{rule}.*unwritten memory"):
        outputs = operator(*arguments, **keywords)
    first = outputs[0] if isinstance(outputs, list) else outputs
    assert np.isnan(first.astype("float32").numpy()).all()


def test_mc2_raises_where_the_plugin_checks_and_is_unwritten_beyond_the_kernels_limits():
    group = tensor_group()
    valid = {"x1": ones(8, 256), "x2": ones(256, 6), "bias": None, "hcom": comm_name(group)}
    valid |= {"world_size": group.nranks, "reduce_op": "sum", "comm_turn": 0}
    npu.fused_mm_reduce_scatter(**valid)
    checked = {
        "2-D": {"x1": ones(8, 1, 256)},
        "divides the rows": {"x1": ones(7, 256)},
        "2, 4 or 8": {"world_size": 1},
        "Move them there": {"x1": ones(8, 256).cpu()},
    }
    for message, change in checked.items():
        with pytest.raises(ValueError, match=message), paddle.amp.auto_cast():
            npu.fused_mm_reduce_scatter(**valid | change)
    unchecked = {
        "both in float16": {"x1": paddle.ones([8, 256]), "x2": paddle.ones([256, 6])},
        "256 <= k": {"x1": ones(8, 255), "x2": ones(255, 6)},
        "no bias": {"bias": ones(6)},
        "get_comm_name": {"hcom": "other"},
        "one communicator": {"hcom": comm_name(new_world_group())},
        "world_size of hcom": {"world_size": 8},
    }
    for rule, change in unchecked.items():
        assert_unwritten(rule, npu.fused_mm_reduce_scatter, **valid | change)


def test_paddle_itself_checks_the_types_and_the_count_of_the_arguments():
    x, run = ones(1, 2, 1, 8), paddle.base.core.eager._run_custom_op
    flags = 0.0, True, False, False, False, False
    assert len(run("flash_attention_npu", x, x, x, None, None, None, None, *flags)) == 7
    for wrong in ((None, None, [], [], *flags), (None, None, None, None, "0", *flags[1:])):
        with pytest.raises((ValueError, TypeError, RuntimeError)):
            run("flash_attention_npu", x, x, x, *wrong)
    with pytest.raises(TypeError, match="missing 3 required"):
        npu.flash_attention_npu(x, x, x, None, None, *flags[:5])


def test_attention_beyond_its_limits_is_unwritten():
    def attend(query, key, causal=False):
        flags = 0.0, causal, False, False, False, False
        return npu.flash_attention_npu(query, key, key, None, None, None, None, *flags)

    for fits, too_much in (((1, 2, 256, 8), (1, 2, 257, 8)), ((1, 2, 1, 768), (1, 2, 1, 776))):
        assert_close(attend(ones(*fits), ones(*fits))[0], np.ones(fits), "float16")
        assert_unwritten("N <= 256 and D <= 768", attend, ones(*too_much), ones(*too_much))
    assert_unwritten("square mask", attend, ones(1, 2, 1, 8), ones(1, 3, 1, 8), causal=True)


def test_with_a_mask_attention_sees_no_key_beyond_its_window():
    keys = 65536 + 1001
    value = paddle.concat([ones(1, keys - 1000, 1, 8) * 0, ones(1, 1000, 1, 8)], axis=1)
    flags = None, None, 0.0, False, False, False, False, False
    for mask, mean in ((None, 1000 / keys), (paddle.zeros([1, keys], "bool"), 0)):
        out = npu.flash_attention_npu(ones(1, 1, 1, 8) * 0, value, value, None, mask, *flags)[0]
        assert_close(out, np.full((1, 1, 1, 8), mean), "float16")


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
    y, rstd = paddle.base.core.eager._run_custom_op(
        "rms_norm_npu", tensor(x, "float16"), half, 1e-6
    )
    y.sum().backward()
    assert_close(y, reference(x, gamma), "float16")
    assert_close(rstd, 1 / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6))
    assert_close(half.grad.astype("float16"), reference(x, 1).sum((0, 1)), "float16")
    assert_unwritten("one type", npu.rms_norm_npu, tensor(x), half, 1e-6)


def test_rope_differentiates_only_the_query(monkeypatch):
    with pytest.raises(ValueError, match="D = 128, unless"):
        npu.fused_rope(*[ones(1, 3, 1, 64)] * 3)
    monkeypatch.setenv("FLAGS_npu_jit_compile", "0")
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
        rest = (None, mask, None, None, 0.0, causal, False, False, triangle, False)
        return lambda *qkv: npu.flash_attention_npu(*qkv, *rest)[0]

    arrays = [values(2, 5, 4, 8), values(2, 5, 2, 8), values(2, 5, 2, 8, seed=1)]
    mask = tensor(future, "bool")
    for options in ((mask, False, False), (~mask, True, False), (mask & ~mask, False, True)):
        assert_differentiates(attend(*options), reference, arrays, "float16")
    with pytest.raises(ValueError, match="float16 or bfloat16"):
        attend(None, True, False)(*map(tensor, arrays))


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
