"""The XPU backend on the fused kernels of Paddle's XPU build, without `paddle_xpu`. Emulated."""

import contextlib
import json
import os
from unittest import mock

import example_runs
import numpy as np
import packing
import paddle
import pytest
import ranks
from support import close, draw, rank, reference, share, tensor, variables
from tiny_llama import llama

import vendor_layers as vl
from vendor_layers import mpu, ops, toolkit
from vendor_layers.backends import xpu
from vendor_layers.errors import UsageError
from vendor_layers.paddle_internals.operators import kernel_dtypes
from vendor_layers.testing import emulator

pytestmark = ranks.ON_EXACT_XPU
on_xpu2 = pytest.mark.ranks(
    2,
    emulate="xpu",
    env={"VENDOR_LAYERS_EMULATED_CHIP": "xpu2", "VENDOR_LAYERS_EMULATED_PADDLE_XPU": "0"},
)
TOLERANCES = {"float32": 1e-5, "float16": 4e-3, "bfloat16": 3e-2}


@contextlib.contextmanager
def only_on(*kernels, **more):
    """The block calls these kernels, and nothing in it falls back."""
    before = emulator.calls.copy()
    absent = mock.patch.object(xpu.extension, "is_installed", lambda: False)
    with absent, variables(**{"VENDOR_LAYERS_STRICT": "1"} | more):
        yield
    assert set(kernels) <= set(emulator.calls - before)


def narrow(values, dtype):
    x = tensor(values).astype(dtype).detach()
    x.stop_gradient = False
    return x, x.astype("float32").numpy().astype("float64")


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_flash_attention_takes_masks_and_any_alignment(dtype):
    padding = np.arange(6) >= np.array([0, 3])[:, None, None, None]  # it blinds three queries
    bias = np.round(draw(1, 4, 1, 6) * 4) / 4
    for queries, mask in ((6, None), (3, None), (6, padding), (3, bias), (1, padding)):
        given = (
            None if mask is None else paddle.to_tensor(mask, None if mask is padding else "float32")
        )
        dense = packing.visibility(queries, 6, True)
        dense = np.where(dense, bias, -np.inf) if mask is bias else dense & (mask is None or mask)
        query, key, _ = packing.heads(2, queries, 6)
        with only_on("flash_attn"):
            packing.assert_attends(
                lambda *inputs, given=given: ops.attention(*inputs, causal=True, mask=given),
                [query, key, draw(2, 6, 2, 16)],
                dense,
                dtype,
            )


@pytest.mark.parametrize(
    ("kernel", "dtype", "causal", "window"),
    [
        ("flash_attn_unpadded", "float32", True, None),
        ("flash_attn_unpadded", "bfloat16", False, None),
        ("flashmask_attention", "float16", True, 3),
        ("flash_attn", "float32", True, 3),
    ],
)
def test_packed_documents_and_windows(kernel, dtype, causal, window):
    ids = np.array([[0, 0, 0, 0, 0, 1, 2, 2], [5, 5, 6, 6, 6, 6, 6, 6]])
    options = {"causal": causal, "window": window, "segment_ids": paddle.to_tensor(ids)}
    with only_on(kernel):
        packing.assert_attends(
            lambda *inputs: ops.attention(*inputs, **options),
            packing.heads(2, 8),
            packing.visibility(8, 8, causal, ids, window),
            dtype,
        )


@pytest.mark.parametrize("backend", ["xpu", "native"])
def test_a_frozen_input_does_not_break_a_gradient_kernel(backend):
    """As in the first block under LoRA. The kernels write a gradient for every input."""
    arrays, x, weight = packing.heads(1, 4), draw(3, 8), draw(8)
    inputs = [tensor(array, trained=index == 0) for index, array in enumerate(arrays)]
    rows, scale = tensor(x, trained=False), tensor(weight)
    with only_on("flash_attn", "fused_rms_norm_ext", VENDOR_LAYERS_BACKEND=backend):
        (ops.attention(*inputs, causal=True).sum() + ops.rms_norm(rows, scale).sum()).backward()
    out, gradients = reference.attention(*arrays, True, None, None)
    close(inputs[0].grad, gradients(np.ones_like(out))[0])
    close(scale.grad, reference.rms_norm(x, weight, 1e-6)[1](np.ones_like(x))[1])
    assert all(frozen.stop_gradient and frozen.grad is None for frozen in (rows, *inputs[1:]))


@pytest.mark.parametrize("mode", ["half", "interleave"])
def test_rotary_with_a_table_for_each_row_of_the_batch(mode):
    x, (cos, sin), grad = draw(2, 3, 4, 8), draw(2, 2, 3, 1, 8), draw(2, 3, 4, 8, seed=1)
    y, gradients = reference.rotary_mul(x, cos, sin, mode)
    with only_on("fused_rotary_position_embedding"):
        out = ops.rotary_mul(given := tensor(x), tensor(cos, False), tensor(sin, False), mode)
        out.backward(tensor(grad))
    close(out, y)
    close(given.grad, gradients(grad)[0])


def test_the_norm_takes_a_float32_weight_with_a_16_bit_input():
    (x, exact), weight = narrow(draw(3, 8), "bfloat16"), draw(8)
    with only_on("fused_rms_norm_ext"):
        out = ops.rms_norm(x, tensor(weight))
    assert out.dtype == paddle.bfloat16
    close(out, reference.rms_norm(exact, weight, 1e-6)[0], TOLERANCES["bfloat16"])


def test_experts_rows_are_combined_though_dropped_shared_or_junk():
    rows, probs, grad = draw(5, 8), draw(3, 2) * [1, 0] + [[0, 0], [0, 0], [0, 2]], draw(3, 8)
    slots = np.array([0, 4, 0, 1, 5, 2], "int32")
    rows[4] = np.nan
    y, gradients = reference.moe_token_unpermute(rows, slots, probs)
    inputs = tensor(rows), tensor(probs)
    with only_on("moe_combine"):
        out = ops.moe_token_unpermute(inputs[0], paddle.to_tensor(slots), inputs[1])
        out.backward(tensor(grad))
    for actual, expected in zip(
        (out, *(x.grad for x in inputs)), (y, *gradients(grad)), strict=True
    ):
        close(actual, expected)


def losses_and_slopes(logits, target):
    shifted = logits - logits.max(1, keepdims=True)
    softmax = np.exp(shifted) / np.exp(shifted).sum(1, keepdims=True)
    hits = target[:, None] == np.arange(logits.shape[1])
    counted = (target >= 0)[:, None]
    return -np.log((softmax * hits).sum(1) + ~counted[:, 0]), (softmax - hits) * counted


def test_the_parallel_loss_runs_on_the_kernel_and_ignores_a_row_of_nan():
    logits, target = draw(4, 12) + 1000, np.array([11, -100, 0, 6])
    losses, slopes = losses_and_slopes(logits.astype("float32").astype(float), target)
    logits[1] = np.nan
    given = tensor(share(logits, 1))
    with only_on("c_softmax_with_cross_entropy"):
        out = mpu.vocab_parallel_cross_entropy(given, paddle.to_tensor(target))
        out.sum().backward()
        with pytest.raises(UsageError, match="same logits"):
            mpu.vocab_parallel_cross_entropy(tensor(draw(2, 12), False), paddle.to_tensor([1, 2]))
    close(out, losses)
    close(given.grad, share(slopes, 1))


def test_unequal_shares_of_the_vocabulary_are_padded_for_the_kernel():
    logits, target = draw(4, 11), np.array([10, 3, 4, 7])
    losses, slopes = losses_and_slopes(logits, np.where(target == 7, -1, target))
    for cut in (4, 6):
        given = tensor(np.split(logits, [cut], 1)[rank()])
        with only_on("c_softmax_with_cross_entropy"):
            out = mpu.vocab_parallel_cross_entropy(given, paddle.to_tensor(target), ignore_index=7)
            out.sum().backward()
        close(out, losses)
        close(given.grad, np.split(slopes, [cut], 1)[rank()])


@pytest.mark.parametrize("backend", ["xpu", "native"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_products_add_into_a_float32_total_without_loss(backend, dtype):
    (x, left), (grad, right) = narrow(draw(6, 4), dtype), narrow(draw(6, 5), dtype)
    total = tensor(draw(4, 5), trained=False)
    absent = mock.patch.object(xpu.extension, "is_installed", lambda: False)
    with absent, variables(VENDOR_LAYERS_BACKEND=backend), paddle.no_grad():
        del os.environ["XPU_PADDLE_FC_FLOAT"]  # TF32 is enough
        with paddle.amp.auto_cast(level="O2", dtype=dtype):
            toolkit.active_backend().accumulate_weight_gradient(x, grad, total)
    close(total, draw(4, 5) + left.T @ right)


@pytest.mark.ranks(2, emulate="xpu", env=ranks.EXACT_ON_XPU, initialize=False)
@pytest.mark.needs(folder=example_runs.run_on_one_rank)
@pytest.mark.parametrize("has_extension", [True, False])
@pytest.mark.parametrize("model", [example_runs.DENSE, example_runs.EXPERTS])
def test_the_example_llama_trains_with_the_cpus_losses_and_never_on_the_host(model, has_extension):
    present = mock.patch.object(xpu.extension, "is_installed", lambda: has_extension)
    with present, variables(VENDOR_LAYERS_STRICT=str(not has_extension)):
        losses = example_runs.losses_of(f"{model} --tensor 2", 3)
        assert "no such kernel" not in str(vl.explain())
        mpu.destroy_model_parallel()
    if losses is not None:
        expected = json.loads((example_runs.OF_ONE_RANK / "losses").read_text())[model]
        assert losses == pytest.approx(expected[:3], rel=1e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_llama_trains_in_16_bits_and_decodes_with_no_fallback(dtype):
    ids = paddle.to_tensor(np.random.default_rng(0).integers(0, 14, [2, 7]))
    fused = "flash_attn", "fused_rms_norm_ext", "fused_rotary_position_embedding", "moe_combine"
    with only_on(*fused, "c_softmax_with_cross_entropy"):
        model = llama(14, 16, 16, 1, 4, 2, head_dim=8, num_experts=4, router_aux_loss_coef=0.01)
        optimizer = paddle.optimizer.AdamW(0.01, parameters=model.parameters())
        paddle.amp.decorate(model, optimizer, "O2", dtype)
        losses = []
        for _ in range(2):
            with paddle.amp.auto_cast(level="O2", dtype=dtype):
                losses.append(model(ids, ids))
            losses[-1].backward()
            optimizer.step()
            optimizer.clear_grad()
        model.eval()
        assert 0 <= model.generate([[1, 2, 3]], 1)[0][0] < 14
    assert losses[1].item() < losses[0].item() < 3


def test_explain_says_that_products_are_rounded_and_that_nothing_overlaps():
    assert "XPU_PADDLE_FC_FLOAT=1" in str(vl.explain())
    assert "no collective overlaps" in str(vl.explain())


@on_xpu2
def test_a_registered_kernel_that_the_chip_does_not_list_is_not_used():
    x = tensor(draw(1, 4, 2, 8))
    assert kernel_dtypes("add", "xpu") >= {"float32"}  # which the list has as elementwise_add
    assert "flash_attn" in paddle.base.core._get_registered_phi_kernels("function")
    with pytest.raises(RuntimeError, match="flash_attn"):
        paddle._C_ops.flash_attn(x, x, x, None, None, 0.0, True, False, False, "")
    with variables(**ranks.EXACT_ON_XPU):
        assert vl.explain().backend == "xpu" and "paddle_xpu is not installed" in str(vl.explain())
        assert not vl.explain().to_dict()["fallbacks"]
        packing.assert_attends(
            lambda *inputs: ops.attention(*inputs, causal=True),
            packing.heads(1, 4),
            packing.visibility(4, 4, True),
        )


@on_xpu2
def test_an_xpu2_multiplies_in_int16_and_has_no_bfloat16_amp():
    x = paddle.to_tensor([[32767.0, 1.25]])
    assert (x @ paddle.to_tensor([[0.0], [1.0]])).item() == 1
    with pytest.warns(UserWarning, match="bfloat16"), paddle.amp.auto_cast(dtype="bfloat16"):
        assert (x @ x.T).dtype == paddle.float32
