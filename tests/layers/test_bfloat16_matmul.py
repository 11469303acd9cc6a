"""The operands that we hand to oneDNN's bfloat16 matmul.

Few processors can run that matmul, so NumPy stands in for it and reads the same raw arguments.
"""

import gc
import weakref
from unittest import mock

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onednn_stand_in import StandInOneDnn
from paddle.distributed.fleet.utils import recompute
from support import close, draw, fill, share, tensor, variables, whole

import vendor_layers as vl
from vendor_layers import ops
from vendor_layers.backends.cpu import libraries
from vendor_layers.backends.cpu.matmul import MatmulBackend
from vendor_layers.parallel.tensor import functional, linear


def rounded(values):
    """The nearest bfloat16, which has eight significant bits, in float64."""
    fraction, exponent = np.frexp(values.astype("float32").astype("float64"))
    return np.ldexp(np.rint(fraction * 256) / 256, exponent)


def stored_as(values, layout):
    values = values.astype("float32")
    if layout.startswith("transposed"):
        return stored_as(values.T, layout.removeprefix("transposed ")).t()
    if layout == "sliced":
        return paddle.to_tensor(np.pad(values, 2))[2:-2, 2:-2]
    if layout == "stepped":
        return paddle.to_tensor(values.repeat(2, axis=1))[:, ::2]
    return paddle.to_tensor(values)


LAYOUTS = ["dense", "sliced", "stepped", "transposed dense", "transposed sliced"]
OPERANDS = st.tuples(st.sampled_from(LAYOUTS), st.booleans())


@pytest.mark.parametrize("has_kernels", [True, False])
@given(
    st.integers(5, 40), st.integers(1, 40), st.integers(1, 40), OPERANDS, OPERANDS, st.booleans()
)
def test_operands_are_rounded_in_any_layout(has_kernels, m, n, k, first, second, has_bias):
    backend = MatmulBackend()
    backend.use(StandInOneDnn(), libraries.load_kernels() if has_kernels else None)
    a, b, bias = draw(m, k), draw(k, n, seed=1), draw(n, seed=2)
    operands = [
        stored_as(values.T if transposed else values, layout)
        for values, (layout, transposed) in ((a, first), (b, second))
    ]
    given_bias = paddle.to_tensor(bias, "float32") if has_bias else None
    out = backend.matmul(*operands, first[1], second[1], given_bias, "bfloat16")
    np.testing.assert_allclose(out.numpy(), rounded(a) @ rounded(b) + has_bias * bias, atol=1e-5)


def test_a_layer_rounds_in_backward_too(monkeypatch):
    onednn = StandInOneDnn()
    monkeypatch.setattr(libraries, "load_onednn", lambda: onednn)
    values, weight, grad = draw(9, 7), draw(7, 6, seed=1), draw(9, 6, seed=2)
    with variables():
        layer = vl.Linear(7, 6, bias_attr=False)
        layer.weight.set_value(weight.astype("float32"))
        x = paddle.to_tensor(values, "float32", stop_gradient=False)
        with vl.matmul_precision("bfloat16"):
            out = layer(x)
        out.backward(paddle.to_tensor(grad, "float32"))
        roundings = vl.explain().to_dict()["operations"]["matmul_operand"]["calls"]
    assert (onednn.calls, roundings) == (3, 4)  # only the weight is rounded twice
    values, weight, grad = map(rounded, (values, weight, grad))
    np.testing.assert_allclose(out.numpy(), values @ weight, atol=1e-5)
    np.testing.assert_allclose(x.grad.numpy(), grad @ weight.T, atol=1e-5)
    np.testing.assert_allclose(layer.weight.grad.numpy(), values.T @ grad, atol=1e-5)


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("first, then", [("bfloat16", "float32"), ("float32", "bfloat16")])
def test_fleets_recompute_runs_again_at_the_precision_of_forward(
    monkeypatch, is_reentrant, first, then
):
    """The shapes are square, so that nothing would raise if input and weight changed places."""
    onednn = libraries.load_onednn()
    onednn.gemm_bfloat16 = StandInOneDnn().gemm_bfloat16
    monkeypatch.setattr(libraries, "load_onednn", lambda: onednn)
    values, weight, grad = (draw(8, 8, seed=seed) for seed in range(3))
    with variables():
        layer, x = vl.Linear(8, 8, bias_attr=False), tensor(values)
        fill(layer.weight, weight)
        with vl.matmul_precision("bfloat16"), vl.matmul_precision(first):
            out = recompute(layer, x, use_reentrant=is_reentrant, preserve_rng_state=False)
        with vl.matmul_precision(then):
            out.backward(tensor(grad))
    if first == "bfloat16":
        values, weight, grad = map(rounded, (values, weight, grad))
    close(x.grad, grad @ weight.T)
    close(layer.weight.grad, values.T @ grad)


@pytest.mark.parametrize("why", ["frozen weight", "cheap input", "recompute", "rounded"])
def test_a_layer_that_rounds_keeps_no_float32_input(monkeypatch, why):
    monkeypatch.setattr(libraries, "load_onednn", StandInOneDnn)
    gc.collect()  # so that no earlier tensor is freed meanwhile
    values, grad, addresses = draw(256, 1024), draw(256, 6, seed=2), []
    with variables():
        layer = vl.Linear(512, 6, bias_attr=False)
        layer.weight.stop_gradient = why == "frozen weight"

        def block(x):
            hidden = ops.swiglu(x)
            addresses.append(hidden.data_ptr())
            with vl.matmul_precision("bfloat16"):
                return layer(hidden)

        x = paddle.to_tensor(values, "float32", stop_gradient=False)
        if why == "recompute":
            monkeypatch.setattr(linear, "recipe_of", lambda x: None)
            out = recompute(block, x, use_reentrant=False, preserve_rng_state=False)
        else:
            if why == "rounded":
                monkeypatch.setattr(linear, "recipe_of", lambda x: None)
            out = block(x)
        with paddle.no_grad():  # the pool gives the lowest free address
            assert ops.swiglu(x).data_ptr() == addresses[0]
            hidden = ops.swiglu(x).numpy()
        out.backward(paddle.to_tensor(grad, "float32"))
    if why != "frozen weight":
        expected = rounded(hidden).T @ rounded(grad)
        np.testing.assert_allclose(layer.weight.grad.numpy(), expected, atol=1e-4)


def test_a_layer_binds_once_and_keeps_no_rounded_weight(monkeypatch):
    monkeypatch.setattr(libraries, "load_onednn", StandInOneDnn)
    x, grad, roundings = draw(9, 7), draw(9, 6, seed=2), []
    rounding = MatmulBackend.matmul_operand

    def noted(*arguments):
        roundings.append(weakref.ref(out := rounding(*arguments)))
        return out

    monkeypatch.setattr(MatmulBackend, "matmul_operand", noted)
    binds = mock.patch.object(functional, "Matmuls", wraps=functional.Matmuls)
    with variables(), vl.matmul_precision("bfloat16"), binds as made:
        layer = vl.Linear(7, 6, bias_attr=False)
        for seed in range(2):
            fill(layer.weight, weight := draw(7, 6, seed=seed))
            roundings.clear()
            out = layer(given := tensor(x) * 1)
            assert [alive().shape for alive in roundings if alive() is not None] == [[9, 7]]
            given.scale_(5)  # which backward does not read
            out.backward(tensor(grad))
            close(out, rounded(x) @ rounded(weight))
        assert made.call_count == 1
        with paddle.no_grad():
            for seed in range(2):
                fill(layer.weight, weight := draw(7, 6, seed=seed))
                close(layer(tensor(x)), rounded(x) @ rounded(weight))
    close(layer.weight.grad, 2 * rounded(x).T @ rounded(grad))


@pytest.mark.ranks(2)
@pytest.mark.ranks(2, emulate="npu")
@pytest.mark.parametrize("length", [7, 1])
def test_second_order_gradients_reach_an_input_that_was_not_kept(monkeypatch, length):
    monkeypatch.setattr(libraries, "load_onednn", StandInOneDnn)
    x, grad, probe = draw(length, 5, 4), draw(length, 5, 6, seed=1), draw(4, 6, seed=2)
    with variables():
        for kind in (vl.ColumnParallelLinear, vl.ColumnSequenceParallelLinear):
            cut = (lambda a: a) if kind is vl.ColumnParallelLinear else (lambda a: share(a, 0))
            layer, given = kind(4, 6, gather_output=False), tensor(cut(x))
            with vl.matmul_precision("bfloat16"):
                out = layer(given)
            (dw,) = paddle.grad(out, layer.weight, tensor(share(grad, 2), False), create_graph=True)
            close(whole(layer.weight, dw), x.reshape(-1, 4).T @ grad.reshape(-1, 6), 1e-2)
            dw.backward(tensor(share(probe, 1), False))
            if given.shape[0]:
                close(given.grad, cut(grad @ probe.T))
