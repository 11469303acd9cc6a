"""One process: every build of the C kernels, and what the conformance kit leaves out."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packing import check_random_call
from support import close, draw, reference, tensor, variables

import vendor_layers as vl
from vendor_layers import ops
from vendor_layers.backends.cpu.libraries import INSTRUCTION_SETS
from vendor_layers.errors import UsageError
from vendor_layers.resolver import resolve
from vendor_layers.testing.kit import cases, worker

pytestmark = pytest.mark.filterwarnings("ignore::vendor_layers.errors.FallbackWarning")


@pytest.fixture(params=INSTRUCTION_SETS)
def instruction_set(request):
    flags = Path("/proc/cpuinfo").read_text().split()
    if request.param != "baseline" and request.param.replace("512", "512vl") not in flags:
        pytest.skip(f"this processor has no {request.param}")
    with variables(VENDOR_LAYERS_MAX_CPU_ISA=f" {request.param.upper()}"):
        assert request.param in resolve().implementations["attention"]
        yield


def test_an_unknown_instruction_set_is_refused():
    with variables(VENDOR_LAYERS_MAX_CPU_ISA="sse9"), pytest.raises(UsageError, match="avx2"):
        resolve()


def test_each_build_conforms(instruction_set):
    subjects = [
        *ops.declarations(),
        "matmul",
        "transformer_block",
        "cross_entropy_terms",
        "ParallelCrossEntropy",
    ]
    for case in cases.all_cases():
        if case.dtype == "float32" and case.subject in subjects:
            # The builds differ in how they cut a row into vectors.
            effort = cases.USUAL if case.variant == "sizes_of_width" else cases.QUICK
            assert not worker.run_case(case, effort).get("problems"), case
    with_kernels = [name for name in ops.declarations() if resolve().implementations[name]]
    assert len(with_kernels) >= 7 and all(resolve().calls[name] for name in with_kernels)


def test_each_build_runs_a_whole_decoder(instruction_set):
    for case in (case for case in cases.all_cases() if case.subject in cases.DECODING):
        found = worker.run_case(case, cases.USUAL)
        assert not found["problems"] and found["ran"] == [case.subject], (case, found)


def test_packed_attention_at_any_size(instruction_set):
    for seed in range(100, 116):
        check_random_call(seed)
    assert resolve().calls["packed_attention"] >= 16


def test_attention_at_any_size(instruction_set):
    sizes = [st.integers(1, most) for most in (2, 150, 150, 3, 3, 70, 70)]

    @settings(max_examples=25)
    @given(st.tuples(*sizes), st.booleans(), st.booleans())
    def matches(shape, causal, masked):
        batch, queries, keys, key_heads, group, width, value_width = shape
        arrays = (
            draw(batch, queries, key_heads * group, width),
            draw(batch, keys, key_heads, width, seed=1),
            draw(batch, keys, key_heads, value_width, seed=2),
        )
        mask = draw(batch, 1, queries, keys) > 0 if masked else None
        y, gradients = reference.attention(*arrays, causal, mask, None)
        inputs, grad = list(map(tensor, arrays)), draw(*y.shape)
        out = ops.attention(*inputs, causal=causal, mask=paddle.to_tensor(mask) if masked else None)
        out.backward(tensor(grad))
        found = out, *(x.grad for x in inputs)
        for actual, expected in zip(found, (y, *gradients(grad)), strict=True):
            np.testing.assert_allclose(actual.numpy(), expected, rtol=1e-4, atol=1e-4)

    matches()


def test_products_of_few_rows_at_any_size(instruction_set):
    @settings(max_examples=40)
    @given(st.integers(1, 18), st.integers(1, 600), st.integers(1, 600), st.booleans())
    def matches(rows, inner, columns, transposed):
        x, weight, bias = draw(rows, inner), draw(inner, columns, seed=1), draw(columns)
        stored = tensor(weight.T if transposed else weight)
        out = vl.mpu.parallel_matmul(tensor(x), stored, transposed, bias=tensor(bias))
        np.testing.assert_allclose(out.numpy(), x @ weight + bias, atol=1e-4)

    matches()


def test_the_kernels_are_right_on_several_threads():
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "baseline and not threads"]
    done = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "3"}, timeout=300)
    assert done.returncode == 0


@pytest.mark.parametrize("backend", ["cpu", "native"])
def test_huge_inputs_stay_finite(backend):
    x, weight = draw(3, 16) * 1e30, draw(16)
    with variables(VENDOR_LAYERS_BACKEND=backend):
        given = tensor(x)
        out = ops.rms_norm(given, tensor(weight))
        out.sum().backward()
        close(out, reference.rms_norm(x, weight, 1e-6)[0])
        heads = tensor(draw(1, 4, 1, 8) * 1e4)
        results = (
            given.grad,
            ops.swiglu(given, tensor(x * 0 + 1)),
            ops.attention(heads, heads, heads),
        )
    assert all(np.isfinite(result.numpy()).all() for result in results)


@pytest.mark.parametrize("junk", [np.nan, np.inf])
def test_portable_attention_passes_a_spoilt_key_on(junk):
    heads, key = np.abs(draw(1, 70, 1, 8)), draw(1, 70, 1, 8, seed=1)
    key[0, 30, 0, 2] = junk
    with variables(VENDOR_LAYERS_BACKEND="native"):
        assert ops.attention(tensor(heads), tensor(key), tensor(heads)).isnan().all()


def test_the_vendors_documented_routing():
    ids = paddle.to_tensor([[0, 4], [4, 3], [4, 2], [1, 1]])
    rows, sorted_indices = ops.moe_token_permute(tensor(np.arange(4)[:, None]), ids)
    assert sorted_indices.tolist() == [0, 5, 6, 4, 7, 3, 1, 2]
    assert rows.flatten().tolist() == [0, 3, 3, 2, 1, 0, 1, 2]


@pytest.mark.parametrize("batch", [1, 2])
def test_decoding_with_a_cache_equals_one_pass(batch):
    q, k, v = (draw(batch, 150, heads, 8, seed=n) for n, heads in enumerate((4, 2, 2)))
    expected, cache = reference.attention(q, k, v, True, None, None)[0], ops.KeyValueCache()
    for stop in (5, 6, 70, 71, 150):
        query, key, value = (tensor(x[:, cache.length : stop], False) for x in (q, k, v))
        start = cache.length
        close(ops.attention(query, *cache.append(key, value), causal=True), expected[:, start:stop])


def test_a_second_order_gradient_is_right_on_native_and_refused_by_the_kernels():
    x, weight, step = draw(3, 8), draw(8), 1e-6 * draw(3, 8, seed=1)

    def penalty_gradient():
        given = tensor(x)
        (dx,) = paddle.grad(ops.rms_norm(given, tensor(weight)), given, create_graph=True)
        return paddle.grad((dx * dx).sum(), given)[0].numpy()

    ends = [(reference.rms_norm(x + s, weight, 1e-6)[1](x**0)[0] ** 2).sum() for s in (step, -step)]
    with variables(VENDOR_LAYERS_BACKEND="native"):
        close((penalty_gradient() * step).sum(), (ends[0] - ends[1]) / 2, 1e-3)
    with pytest.raises(Exception, match="no second-order gradient"):
        penalty_gradient()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.rms_norm(x, x[0, 0, :, 0]), "weight must have their shape"),
        (lambda x: ops.rms_norm(x.astype("int32"), x[0, 0, 0]), "floating-point"),
        (lambda x: ops.add_rms_norm(x, x[:1], x[0, 0, 0]), "one shape"),
        (lambda x: ops.rotary_mul(x, x[0], x[0]), "does not fit"),
        (lambda x: ops.rotary_mul(x, x, x, "neox"), "Unknown rotary_mode"),
        (lambda x: ops.swiglu(x[..., :3]), "gate and up"),
        (lambda x: ops.attention(x, x[:, :, :3], x[:, :, :3]), "divide the query heads"),
        (lambda x: ops.attention(x, x, x, mask=x[0, 0]), "The mask must be"),
        (lambda x: ops.moe_token_permute(x[0, 0], paddle.arange(3)), "expert ids"),
        (lambda x: ops.moe_token_unpermute(x[0, 0], paddle.arange(4) - 1), "holds -1"),
    ],
)
def test_a_wrong_argument_is_a_clear_error(call, message):
    with pytest.raises(UsageError, match=message):
        call(paddle.ones([2, 3, 4, 6]))
