"""Each patch in one process, against PaddleNLP's own code."""

import importlib
import re
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import paddle
import pytest
import snapshots
import tiny_models as tiny
from paddlenlp import transformers
from paddlenlp.transformers import linear_utils

import vendor_layers
from vendor_layers import resolver
from vendor_layers.errors import FallbackError, FallbackWarning

FULL = np.ones((2, tiny.LENGTH), "int64")
POSITIONS = np.arange(tiny.LENGTH)
families = pytest.mark.parametrize("family", tiny.FAMILIES)


@pytest.fixture(autouse=True)
def _fresh_records():
    resolver.reset()
    yield
    resolver.reset()


def compare(family, options=None, **inputs):
    """Returns how often the backend ran each operation."""
    expected = tiny.step(tiny.build(family, **options or {}), **inputs)
    with vendor_layers.retrofit():
        tiny.assert_step(tiny.build(family, **options or {}), expected, **inputs)
    return tiny.calls()


def test_linear_utils_names_are_ours():
    with vendor_layers.retrofit():
        for name in linear_utils.__all__:
            assert getattr(linear_utils, name) is getattr(vendor_layers, name)
        assert type(tiny.build("Llama").llama.layers[0].mlp.up_proj) is vendor_layers.Linear
        assert paddle.nn.Linear is not vendor_layers.Linear


def test_undo_restores_every_attribute():
    importlib.import_module("paddlenlp.trl")  # or its patches would wait for that
    before = snapshots.take("paddle", "paddlenlp")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*is tested with")
        handle = vendor_layers.retrofit()
    with handle:
        patches = vendor_layers.explain().to_dict()["patches"]
        ours = [patch for patch in patches if patch["status"] == "applied"]
        waiting = {p["target"].partition(".")[0] for p in patches if p["status"] != "applied"}
        assert "paddlenlp" not in waiting
        assert len(snapshots.changed(before)) >= len({p["target"] for p in ours}) > 50
        tiny.step(tiny.build("Llama", lora={}))
    assert snapshots.changed(before) == []


@families
def test_every_operation_runs_on_the_backend(family):
    ran = compare(family)
    expected = {"rms_norm": 5, "rotary_mul": 4, "swiglu": 2, "attention": 2, "matmul": 3 * 15}
    assert {name: ran[name] for name in expected} == expected
    assert ran["cross_entropy_terms"] == 1
    assert not vendor_layers.explain().to_dict()["fallbacks"]


@families
def test_the_native_backend_agrees(family, monkeypatch):
    monkeypatch.setenv("VENDOR_LAYERS_BACKEND", "native")
    assert compare(family)["matmul"] == 0


@families
@pytest.mark.parametrize(
    "inputs",
    [
        {"attention_mask": FULL * (POSITIONS < [[5], [8]])},
        {"attention_mask": FULL * (POSITIONS >= [[3], [0]])},
        {"attention_mask": np.ones((2, 8, 8), bool)},
        {"attention_mask": np.stack([POSITIONS[:, None] // 3 == POSITIONS // 3] * 2)[:, None]},
        {"position_ids": np.stack([POSITIONS % 3, POSITIONS[::-1]])},
    ],
    ids=["right padding", "left padding", "bidirectional", "blocks", "positions"],
)
def test_masks_and_positions(family, inputs):
    assert compare(family, **inputs)["attention"] == 2


def test_a_reused_buffer_of_positions_is_read_again():
    shared, different = np.stack([POSITIONS] * 2), np.stack([POSITIONS, POSITIONS % 3])
    expected = tiny.step(tiny.build("Llama"), position_ids=different)
    with vendor_layers.retrofit():
        model, buffer = tiny.build("Llama"), paddle.to_tensor(shared)
        tiny.step(model, position_ids=buffer)
        model.clear_gradients()
        buffer.set_value(different)
        tiny.assert_step(model, expected, position_ids=buffer)


@families
def test_options_that_need_a_gpu_without_us(family):
    """The reference is the unfused model, with packed sequences written out as a mask."""
    ends = np.array([[3, 3, 3, 8, 8, 8, 8, 8], [8] * 8], "int32")
    packed = (POSITIONS[:, None] >= POSITIONS) & (POSITIONS[:, None] < ends[:, None])
    padded = {"attention_mask": FULL * (POSITIONS >= [[3], [0]])}
    for plain, fused in [
        ({}, {}),
        (padded, padded),
        ({"attention_mask": packed}, {"attn_mask_startend_row_indices": ends[:, None]}),
    ]:
        expected = tiny.step(tiny.build(family), **plain)
        with vendor_layers.retrofit():
            model = tiny.build(family, use_flash_attention=True, use_fused_rms_norm=True)
            tiny.assert_step(model, expected, **fused)
    assert (tiny.calls()["attention"], tiny.calls()["packed_attention"]) == (4, 2)


def test_alibi_runs_on_the_backend():
    assert (
        compare("Llama", {"alibi": True}, attention_mask=FULL * (POSITIONS < 6))["attention"] == 2
    )


@families
def test_attention_weights_are_given_on_record(family, monkeypatch):
    inputs = tiny.tensors(tiny.batch()) | {"output_attentions": True, "return_dict": True}
    expected = tiny.build(family)(**inputs)
    with vendor_layers.retrofit():
        model = tiny.build(family, use_flash_attention=True)
        with pytest.warns(FallbackWarning, match="weights are wanted"):
            found = model(**inputs)
        for ours, theirs in zip(found.attentions, expected.attentions, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-6)
        np.testing.assert_allclose(found.logits, expected.logits, atol=1e-5)
        monkeypatch.setenv("VENDOR_LAYERS_STRICT", "1")
        resolver.reset()
        with pytest.raises(FallbackError, match="weights are wanted"):
            model(**inputs)


def test_attention_dropout_is_drawn():
    """By the CPU's kernel, from Paddle's seed."""

    def loss(seed, dropout=0.5):
        model = tiny.build("Qwen2", attention_dropout=dropout)
        paddle.seed(seed)
        return tiny.step(model)[0]

    with vendor_layers.retrofit():
        assert loss(0) == loss(0) and len({loss(0), loss(1), loss(0, dropout=0.0)}) == 3
        assert not vendor_layers.explain().to_dict()["fallbacks"]


@pytest.mark.parametrize(
    "lora",
    [{}, {"rslora": True}, {"lora_use_mixer": True}, {"use_mora": True}, {"use_quick_lora": True}],
    ids=str,
)
def test_lora_variants(lora):
    assert compare("Qwen2", {"lora": lora})["matmul"] > 15


def test_pissa_starts_from_the_base_model():
    expected = tiny.step(tiny.build("Llama", lora={"pissa": True}))[0]
    with vendor_layers.retrofit():
        model = tiny.build("Llama", lora={"pissa": True})
        assert tiny.step(model)[0] == pytest.approx(expected, rel=1e-5)
    assert model.model.llama.layers[0].mlp.up_proj.apply_pissa


@families
def test_a_model_may_outlive_or_predate_the_patches(family):
    expected, early = tiny.step(tiny.build(family)), tiny.build(family)
    with vendor_layers.retrofit():
        tiny.assert_step(early, expected)
        late = tiny.build(family)
    tiny.assert_step(late, expected)


def test_nearly_certain_tokens_still_count_in_the_mean():
    logits = np.full((1, 2, tiny.VOCABULARY), -50, "float32")
    logits[0, :, 0], logits[0, :, 1] = [30, 30], [15.5, 30]  # losses of 5e-7 and ln 2
    inputs = paddle.to_tensor(logits), paddle.zeros([1, 2], "int64")
    expected = float(transformers.LlamaPretrainingCriterion(tiny.configure("Llama"))(*inputs))
    with vendor_layers.retrofit():
        found = float(transformers.LlamaPretrainingCriterion(tiny.configure("Llama"))(*inputs))
    np.testing.assert_allclose([found, expected], np.log(2) / 2, rtol=1e-5)


@pytest.mark.exhaustive
def test_static_graphs_keep_paddlenlps_code():
    ids = paddle.to_tensor(tiny.batch()["input_ids"])
    expected = tiny.build("Llama")(ids)[0].numpy()
    with vendor_layers.retrofit():
        model = tiny.build("Llama")
        model.eval()
        found = paddle.jit.to_static(model, full_graph=True, backend=None)(ids)[0].numpy()
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_the_guide_runs(tmp_path):
    guide = (Path(__file__).parents[2] / "docs" / "guides" / "paddlenlp.md").read_text()
    blocks = re.findall(r"^```python\n(.*?)^```", guide, re.MULTILINE | re.DOTALL)
    assert blocks
    for block in blocks:
        done = subprocess.run(
            [sys.executable, "-c", block], cwd=tmp_path, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr
