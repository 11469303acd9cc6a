"""Each limit of Ascend's operators is checked before the call. Nothing of ours needs the CPU."""

from unittest import mock

import numpy as np
import paddle
import pytest
import tiny_llama
from support import close, draw, reference, tensor, variables, whole

import vendor_layers as vl
from vendor_layers import mpu, ops
from vendor_layers.backend import Refusal
from vendor_layers.backends.npu import fused, limits
from vendor_layers.ops.declaration import TOLERANCES
from vendor_layers.testing import emulator

pytestmark = pytest.mark.ranks(2, emulate="npu", devices=[2, 3])
STRICT = {"VENDOR_LAYERS_STRICT": "1", "FLAGS_NPU_MC2": "1", "VENDOR_LAYERS_NPU_CHIP": "a2"}


def outcome(operation):
    report = vl.explain().to_dict()
    reasons = [f["reason"] for f in report["fallbacks"] if f["subject"] == operation]
    return "ran" if report["operations"][operation]["calls"] else " ".join(reasons)


@pytest.mark.parametrize(
    ("shape", "chip", "expected"),
    [
        ((1, 3, 256, 8), "", "ran"),
        ((1, 3, 257, 8), "", "at most 256 heads"),
        ((1, 3, 1, 768), "950", "ran"),
        ((1, 3, 1, 776), "", "at most 768"),
        ((1, 3, 1, 8), "a3", "chip a3"),
        ((1, 3, 1, 8), "910a", "chip 910a has no kernel"),
    ],
)
def test_attention_is_right_on_both_sides_of_each_limit(shape, chip, expected):
    x = draw(*shape).astype("float16").astype("float64")
    with variables(VENDOR_LAYERS_NPU_CHIP=chip):
        out = ops.attention(*[tensor(x, dtype="float16")] * 3, causal=True)
        assert expected in outcome("attention")
    close(out, reference.attention(x, x, x, True, None, None)[0], 3e-3)


def test_the_chip_is_found(monkeypatch):
    with variables(SOC_VERSION="ascend910_9391"):
        assert limits.chip() == "a2"  # the emulator answers as CANN does
    with variables(VENDOR_LAYERS_NPU_CHIP="Ascend910_9382"):
        assert "says a3, but the chip is a2" in str(vl.explain())
    names = {"Ascend910B4-1": "a2", "Ascend910_9391": "a3", "Ascend950PR_9579": "950"}
    names |= {"Ascend910B": "910a", "Ascend910ProA": "910a", "Ascend910": "unknown", "": "unknown"}
    for name, chip in names.items():
        monkeypatch.setattr(limits, "_soc_name", lambda name=name: name)
        with variables():
            assert limits.chip() == chip
    with variables(SOC_VERSION=" ascend910b1"):
        assert limits.chip() == "a2"


@pytest.mark.parametrize(("dtype", "expected"), [("float16", "overflow"), ("bfloat16", "ran")])
def test_a_large_scale_does_not_overflow_the_query(dtype, expected):
    query, key, value = draw(3, 1, 8, 1, 128)
    query[..., 0], key = 6000, key / 1000
    given = [tensor(x, False).astype(dtype) for x in (query, key, value)]
    with variables():
        out = ops.attention(*given, scale=1.0)
        assert expected in outcome("attention")
    held = (x.astype("float32").numpy().astype("float64") for x in given)
    close(out, reference.attention(*held, False, None, 1.0)[0], TOLERANCES[dtype])


@pytest.mark.parametrize(("keys", "expected"), [(65536, "ran"), (66000, "65,536 tokens")])
def test_a_mask_over_more_keys_than_the_window_takes_the_portable_path(keys, expected):
    value = np.zeros((1, keys, 1, 8))
    value[:, -400:] = 64
    query, key = tensor(np.zeros((1, 1, 1, 8)), dtype="float16"), tensor(value, dtype="float16")
    with variables():
        out = ops.attention(query, key, key, mask=paddle.ones([1, keys], "bool"))
        assert expected in outcome("attention")
    close(out, value.mean(1, keepdims=True), 3e-3)


def test_attention_refuses_lengths_that_are_too_long_to_try():
    def shaped(*shape):
        return mock.Mock(shape=shape, dtype=paddle.float16)

    for query, key in ((2**20 + 1, 1), (1, 2**20 + 1)):
        tensors = shaped(1, query, 1, 8), shaped(1, key, 1, 8), shaped(1, key, 1, 8)
        assert isinstance(fused.OPERATORS["attention"].refusal(*tensors, False, None, 1), Refusal)


@pytest.mark.parametrize(
    ("shape", "jit", "trained", "expected"),
    [
        ((2, 3, 2, 128), None, True, "ran"),
        ((2, 3, 2, 64), None, True, "FLAGS_npu_jit_compile=0"),
        ((2, 3, 2, 64), "", True, "FLAGS_npu_jit_compile=0"),
        ((2, 3, 2, 64), "false", True, "ran"),
        ((1, 3, 2, 832), "0", True, "ran"),
        ((1, 3, 2, 896), "0", True, "below 896"),
        ((1000, 1, 1, 128), "0", False, "below 1,000"),
        ((1, 1, 1000, 128), "0", False, "below 1,000"),
        ((32, 1, 32, 128), "0", True, "ran"),
        ((33, 1, 32, 128), "0", True, "at most 1,024"),
        ((33, 1, 32, 128), "0", False, "ran"),
    ],
)
def test_rotary_is_right_on_both_sides_of_each_limit(shape, jit, trained, expected):
    x, (cos, sin) = draw(*shape), draw(2, 1, shape[1], 1, shape[3])
    given, (y, gradients) = tensor(x, trained), reference.rotary_mul(x, cos, sin, "half")
    with variables(**{} if jit is None else {"FLAGS_npu_jit_compile": jit}):
        out = ops.rotary_mul(given, tensor(cos, False), tensor(sin, False))
        assert expected in outcome("rotary_mul")
        close(out, y)
        if trained:
            out.backward(tensor(x))
            close(given.grad, gradients(x)[0])


@pytest.fixture(params=[True, False], ids=["views", "the vendor's image"])
def strict_bfloat16(request):
    paddle.set_flags({"FLAGS_use_stride_kernel": request.param})
    paddle.set_default_dtype("bfloat16")
    with variables(**STRICT):
        yield
    paddle.set_default_dtype("float32")
    paddle.set_flags({"FLAGS_use_stride_kernel": True})


def test_nothing_of_ours_needs_a_kernel_that_ascend_lacks(strict_bfloat16):
    paddle.seed(0)
    layers = [vl.Linear(4, 4), vl.ColumnParallelLinear(4, 4), vl.VocabParallelEmbedding(4, 4)]
    assert all(layer.weight.astype("float32").numpy().std() > 0.1 for layer in layers)
    cache, steps = ops.KeyValueCache(), draw(1, 70, 2, 8)
    for part in np.split(steps, [3, 4, 69], axis=1):
        keys, _ = cache.append(*[tensor(part, False).astype("bfloat16")] * 2)
    close(keys, steps, 1e-2)
    mask = paddle.ones([1, 2, 70, 70], "bool").triu(1)
    assert not ops.attention(keys, keys, keys, mask=mask)[0, -1].astype("float32").numpy().any()
    ids = paddle.to_tensor([[1, 0], [0, 2]], "int32")
    assert ops.moe_token_permute(keys[0, :2, 0], ids)[1].tolist() == [2, 0, 1, 3]


def llama(**options):
    mpu.model_parallel_manual_seed(0)
    sizes = {"vocab_size": 512, "hidden_size": 512, "intermediate_size": 512}
    return tiny_llama.llama(**sizes, num_hidden_layers=1, **options)


def train(model, dtype):
    optimizer = paddle.optimizer.AdamW(1e-3, parameters=model.parameters(), multi_precision=True)
    if dtype:
        model, optimizer = paddle.amp.decorate(model, optimizer, "O2", dtype, master_grad=True)
    reducer, losses = mpu.GradientReducer(model), []
    ids = paddle.to_tensor(np.random.default_rng(0).integers(0, 512, (2, 8)))
    for _ in range(3):
        before = emulator.host_waits()
        with paddle.amp.auto_cast(bool(dtype), level="O2", dtype=dtype or "float16"):
            loss = model(ids, ids)
        loss.backward()
        waits = [emulator.host_waits() - before]
        reducer.step(optimizer, max_norm=1.0)
        waits.append(emulator.host_waits() - before)
        optimizer.clear_grad()
        losses.append(loss.item())
    in_backward = 1 if dtype else 0  # Ascend's attention gradient waits, and the model has one
    assert waits == [in_backward, in_backward + 1]
    return losses


def test_llama_trains_in_o2_and_decodes_with_mc2_and_no_fallback(strict_bfloat16):
    paddle.set_default_dtype("float32")
    with variables(VENDOR_LAYERS_STRICT="0", VENDOR_LAYERS_BACKEND="native"):
        dense = llama()
        expected = train(dense, None)
        prompt = np.random.default_rng(0).integers(0, 512, (2, 8))[0, :4].tolist()
        tokens = dense.generate([prompt], 4)
    model = llama(sequence_parallel=True, recompute=True)
    np.testing.assert_allclose(train(model, "bfloat16"), expected, rtol=0.02)
    table = model.model.embed_tokens.weight
    close(whole(dense.model.embed_tokens.weight), whole(table, table.float()), 0.1)
    paddle.set_default_dtype("bfloat16")
    decoder = llama()
    decoder.set_state_dict(model.state_dict())
    assert decoder.generate([prompt], 4) == tokens
    report = vl.explain().to_dict()
    ran = {name for name, entry in report["operations"].items() if entry["calls"]}
    assert ran >= {*vl.backend.FUSED_COLLECTIVES, "rms_norm", "rotary_mul", "attention", "swiglu"}
    assert not report["fallbacks"]
