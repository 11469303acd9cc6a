"""Large logits, values behind a mask, and tensors that are not plain."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from meshes import NPU, TWO, use
from support import close, draw, reference, share, tensor, variables

import vendor_layers as vl
from vendor_layers import mpu, ops
from vendor_layers.backends.cpu import CpuBackend
from vendor_layers.errors import BackendError, UsageError
from vendor_layers.mesh.parallel_group import ParallelGroup

pytestmark = [TWO, NPU]


def backends():
    for name in ["cpu", "native"] if vl.get_env_device() == "cpu" else ["npu"]:
        with variables(VENDOR_LAYERS_BACKEND=name):
            yield name


def assert_loss(logits, exact, target, smoothing=0.0):
    loss, gradients = reference.cross_entropy(exact, target, smoothing)
    given = tensor(share(logits, 1))
    found = mpu.vocab_parallel_cross_entropy(given, paddle.to_tensor(target), smoothing)
    found.sum().backward()
    close(found, loss)
    close(given.grad, share(gradients(np.ones(len(target)))[0], 1))


@pytest.mark.parametrize("degree", [1, 2])
def test_a_constant_added_to_a_row_of_logits_changes_nothing(degree):
    use(mp=degree)
    offsets = np.array([0, 1e3, -1e6, 1e7, 1e30, -3e38])[:, None]
    logits = (draw(6, 37) * 3 + offsets).astype("float32")
    exact = logits.astype("float64") - logits.max(1, keepdims=True)
    for _ in backends():
        for smoothing in (0.0, 0.1):
            assert_loss(logits, exact, np.array([0, 36, 5, 20, 18, 19]), smoothing)


@TWO
def test_a_kernel_with_three_terms_is_refused_with_the_remedy(monkeypatch):
    use(mp=2)
    four = CpuBackend.cross_entropy_terms
    monkeypatch.setattr(CpuBackend, "cross_entropy_terms", lambda *given: four(*given)[:, :3])
    with variables(), pytest.raises(BackendError, match=r"\[2, 3\], not \[2, 4\].*fourth column"):
        mpu.vocab_parallel_cross_entropy(tensor(draw(2, 4)), paddle.to_tensor([1, 7]))


@pytest.mark.parametrize("degree", [1, 2])
def test_an_ignored_tokens_logits_may_hold_anything(degree):
    use(mp=degree)
    exact, target = draw(4, 8), np.array([-100, 7, -100, -100])
    logits = exact.copy()
    logits[0, 1], logits[2, 6], logits[3] = np.nan, np.inf, -np.inf
    for _ in backends():
        assert_loss(logits, exact, target)


def attend(arrays, grad, dtype="float32", **options):
    inputs = [tensor(array, False).astype(dtype) for array in arrays]
    for x in inputs:
        x.stop_gradient = False
    out = ops.attention(*inputs, **options)
    out.backward(tensor(grad, False).astype(dtype))
    return [x.astype("float32").numpy() for x in (out, *(x.grad for x in inputs))]


@pytest.mark.parametrize("junk", [np.nan, np.inf, -np.inf, 3e38])
@pytest.mark.parametrize("kind", ["bool", "infinite", "lowest", "-1e4", "bool for each query"])
def test_what_a_mask_hides_has_no_effect(kind, junk):
    clean = [draw(2, 70, 4, 64), draw(2, 80, 2, 64, seed=1), draw(2, 80, 2, 64, seed=2)]
    visible = (np.arange(80) < np.array([[30], [80]]))[:, None, None]
    visible = visible & (draw(2, 4, 70, 80) > -1) if "each" in kind else visible
    hidden = {"infinite": -np.inf, "lowest": np.finfo("float32").min, "-1e4": -1e4}.get(kind)
    mask = paddle.to_tensor(visible if hidden is None else np.where(visible, 0, hidden).astype("f"))
    dirty, grad = [array.copy() for array in clean], draw(2, 70, 4, 64, seed=3)
    dirty[1][0, 30:60] = dirty[2][0, 50:] = junk
    for name in backends():
        dtype, tolerance = ("bfloat16", 3e-2) if name == "npu" else ("float32", 1e-5)
        for causal in (False, True):
            y, gradients = reference.attention(*clean, causal, visible, None)
            found = attend(dirty, grad, dtype, mask=mask, causal=causal)
            for actual, expected in zip(found, (y, *gradients(grad)), strict=True):
                close(actual, expected, tolerance)


def test_junk_is_found_at_the_far_end_of_a_view():
    fused = draw(1, 6, 3, 8)
    y, _ = reference.attention(*np.split(fused[:, :5], 3, 2), True, None, None)
    fused[0, 5, 2, 7] = np.nan
    whole = tensor(fused, False)
    close(ops.attention(*(whole[:, :, n : n + 1] for n in range(3)), causal=True)[:, :5], y)


def test_a_query_whose_keys_all_have_one_finite_bias_still_attends():
    clean = [draw(1, 4, 1, 8, seed=seed) for seed in range(3)]
    dirty, bias = [array.copy() for array in clean], np.array([-1e4, -1e4, -1e4, -np.inf], "f")
    dirty[1][0, 3] = np.nan
    y, _ = reference.attention(*clean, False, np.isfinite(bias), None)
    close(attend(dirty, y, mask=paddle.to_tensor(bias[None]))[0], y, 5e-3)  # float32's step at 1e4


@pytest.mark.parametrize("spoilt", [0, 1, 2])
@pytest.mark.parametrize("by_mask", [False, True])
def test_a_nan_spoils_the_queries_that_see_it_and_no_others(by_mask, spoilt):
    clean = [draw(1, 9, 2, 8, seed=seed) for seed in range(3)]
    dirty, grad = [array.copy() for array in clean], draw(1, 9, 2, 8, seed=3)
    dirty[spoilt][0, 6:, 1, 0], grad[0, 6:, 1] = np.nan, 0
    y, gradients = reference.attention(*clean, True, None, None)
    y[0, 6:, 1] = np.nan
    options = {"mask": paddle.to_tensor(np.tri(9, dtype=bool))} if by_mask else {"causal": True}
    for _ in backends():
        for actual, expected in zip(
            attend(dirty, grad, **options), (y, *gradients(grad)), strict=True
        ):
            np.testing.assert_allclose(actual, expected, atol=1e-5)


def takers(degree):
    ids = paddle.zeros([4], "int64")
    yield lambda x: mpu.vocab_parallel_cross_entropy(x, ids)
    yield lambda x: ops.KeyValueCache().append(x, x)
    yield mpu.split_tensor_into_1d_equal_chunks
    if degree > 1:
        column = vl.ColumnParallelLinear(4, 4)
        yield from (column, vl.RowParallelLinear(4, 4), vl.RowSequenceParallelLinear(4, 4))
        yield from (vl.ColumnSequenceParallelLinear(4, 4), vl.VocabParallelEmbedding(4, 4))
        yield from (getattr(mpu, name) for name in mpu.__all__ if name.endswith("_region"))
        yield from (
            lambda x: mpu.parallel_matmul(x, column.weight),
            ParallelGroup().comm.all_reduce,
        )


@TWO
@pytest.mark.parametrize("degree", [1, 2])
def test_a_distributed_or_sparse_tensor_is_refused_by_name(degree):
    use(mp=degree)
    spread = dist.shard_tensor(paddle.eye(4), dist.ProcessMesh([0, 1]), [dist.Shard(0)])
    for call in takers(degree):
        with pytest.raises(UsageError, match="distributed tensor"):
            call(spread)
    operations = [vl.Linear(4, 4), ops.RMSNorm(4), ops.swiglu, ops.gelu, ops.layer_norm]
    operations += [lambda x: mpu.checkpoint(paddle.sin, x), lambda x: ops.rms_norm(spread, x)]
    for call in [*takers(degree), *operations]:
        for sparse in (paddle.eye(4).to_sparse_coo(2), paddle.eye(4).to_sparse_csr()):
            with pytest.raises(UsageError, match="to_dense"):
                call(sparse)
