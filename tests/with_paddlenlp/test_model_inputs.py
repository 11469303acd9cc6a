"""Masks, positions and folders that PaddleNLP gets wrong with no error, in every family.

The reference is the unfused library without our patches, on the CPU, on input that it gets right.
"""

import contextlib
import inspect

import numpy as np
import paddle
import pytest
import tiny_families as tiny
from paddlenlp.peft import LoRAConfig, LoRAModel, PrefixConfig, PrefixModelForCausalLM
from paddlenlp.peft.prefix import llama_postprocess_past_key_value
from paddlenlp.trainer import Trainer, TrainingArguments

import vendor_layers as vl
from vendor_layers.errors import CheckpointError, UnsupportedError, UsageError

pytestmark = pytest.mark.filterwarnings("ignore")
ORDER = np.arange(tiny.LENGTH)
CAUSAL = ORDER[:, None] >= ORDER
IDS = np.random.default_rng(0).integers(6, tiny.VOCABULARY, [2, tiny.LENGTH])
LEFT_PADDING = (ORDER >= [[3], [0]]).astype("int64")
ROW_INDICES = "attn_mask_startend_row_indices"
ENDS = np.array([[[3] * 3 + [8] * 5]] * 2, "int32")
RESTARTED = np.array([[0, 1, 2, 0, 1, 2, 3, 4]] * 2)
ROTARY = ["Llama", "Qwen2", "Qwen2Moe", "Mistral", "Mixtral", "Gemma", "DeepseekV2"]
WITH_FLASH = [*ROTARY, "ChatGLMv2", "QWen", "Bloom", "Jamba", "GPT"]
LLAMA_3 = {
    "rope_type": "llama3",
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8,
}
ON_THE_NPU = pytest.mark.ranks(1, initialize=False, emulate="npu")
ON_THE_CPU = pytest.mark.ranks(1, initialize=False)
UNROUTABLE = ("Qwen2Moe", "Mixtral", "DeepseekV2", "Jamba")  # without us, they fail in any form


def logits(model, ids=IDS, **inputs):
    model.eval()
    tensors = {name: paddle.to_tensor(x) for name, x in inputs.items()}
    out = model(paddle.to_tensor(ids), **tensors)
    return (out if isinstance(out, paddle.Tensor) else out[0]).astype("float32").numpy()


def plain(family, ids=IDS, options=None, **inputs):
    with vl.retrofit() if family in UNROUTABLE else contextlib.nullcontext():
        return logits(tiny.build(family, **options or {}), ids, **inputs)


def assert_close(found, wanted):
    np.testing.assert_allclose(found, wanted, atol=2e-5 * np.abs(wanted).max())


@ON_THE_CPU
@ON_THE_NPU
@pytest.mark.parametrize("flash", [False, True])
@pytest.mark.parametrize("family", WITH_FLASH)
def test_padding_is_not_seen(family, flash):
    """The padded row must give what its tokens give alone."""
    inputs = {"attention_mask": LEFT_PADDING}
    if family not in ("Bloom", "QWen", "Jamba"):
        inputs["position_ids"] = np.maximum(LEFT_PADDING.cumsum(1) - 1, 0)
    with vl.retrofit():
        model = tiny.build(family, use_flash_attention=flash)
        found = logits(model, **inputs)
        if family != "Jamba":  # its Mamba layers take no mask
            assert_close(found[0, 3:], logits(model, IDS[:1, 3:])[0])
        assert_close(found[1], logits(tiny.build(family), IDS[1:])[0])


@ON_THE_CPU
@ON_THE_NPU
@pytest.mark.parametrize("flash", [False, True])
@pytest.mark.parametrize("family", [*ROTARY, "DeepseekV3", "ChatGLMv2", "QWen", "Bloom", "GPT"])
def test_packed_documents_give_what_they_give_alone(family, flash):
    inputs = {ROW_INDICES: ENDS} | ({} if family == "Bloom" else {"position_ids": RESTARTED})
    fused = {"use_fused_rope": True, "use_fused_rms_norm": family in ("Gemma", "QWen")}
    with vl.retrofit():
        model = tiny.build(family, use_flash_attention=flash, **fused)
        assert ROW_INDICES in inspect.signature(model.forward).parameters  # or Trainer drops it
        found, model = logits(model, **inputs), tiny.build(family)
        alone = [logits(model, IDS[:, part]) for part in (np.s_[:3], np.s_[3:])]
    assert_close(found, np.concatenate(alone, 1))


def test_documents_that_no_mask_keeps_apart_are_refused():
    with vl.retrofit():
        for family in ("ChatGLM", "Jamba", "OPT", "Yuan"):
            with pytest.raises(UnsupportedError, match="a row of its own"):
                logits(tiny.build(family), **{ROW_INDICES: ENDS})


@pytest.mark.parametrize("family", [*ROTARY[:-1], "ChatGLMv2", "QWen", "GPT"])
def test_positions_go_on_after_a_cache(family):
    short = {} if family == "GPT" else {"max_position_embeddings": 4, "max_sequence_length": 4}
    wanted = plain(family)[:, 5:]
    with vl.retrofit():
        model = tiny.build(family, use_flash_attention=True, **short)
        model.eval()
        options = {"use_cache": True, "return_dict": True}
        cache = model(paddle.to_tensor(IDS[:, :5]), **options).past_key_values
        found = model(paddle.to_tensor(IDS[:, 5:]), past_key_values=cache, **options)
    assert_close(found.logits.numpy(), wanted)


def test_a_learnt_prefix_takes_up_no_positions():
    sizes = {"num_attention_heads": 4, "num_hidden_layers": 1, "hidden_size": 16}
    config = PrefixConfig(num_prefix_tokens=2, prefix_projection=False, dtype="float32", **sizes)
    base = tiny.build("Llama", num_key_value_heads=4)
    model = PrefixModelForCausalLM(base, config, llama_postprocess_past_key_value)
    wanted = logits(model)
    with vl.retrofit():
        assert_close(logits(model), wanted)


@pytest.mark.parametrize("family", ["Llama", "Qwen2"])
def test_flash_attention_keeps_a_mask_that_shows_later_tokens(family):
    prefix = np.stack([CAUSAL | (ORDER < 4)] * 2)
    wanted = plain(family, attention_mask=prefix)
    with vl.retrofit():
        found = logits(tiny.build(family, use_flash_attention=True), attention_mask=prefix)
    assert_close(found, wanted)


@ON_THE_CPU
@ON_THE_NPU
@pytest.mark.parametrize("chunk", [1, 3])
@pytest.mark.parametrize("family", ["Llama", "Qwen2"])
def test_flash_attention_over_a_padded_cache(family, chunk):
    def call(part, cache=None):
        inputs = {"input_ids": IDS[:, part], "attention_mask": LEFT_PADDING[:, : part.stop]}
        inputs["position_ids"] = np.stack([ORDER[part]] * 2)
        tensors = {name: paddle.to_tensor(x) for name, x in inputs.items()}
        return model(**tensors, past_key_values=cache, use_cache=True, return_dict=True)

    with vl.retrofit():
        wanted = logits(tiny.build(family), attention_mask=LEFT_PADDING)[:, -chunk:]
        model = tiny.build(family, use_flash_attention=True, use_fused_rope=True)
        cache = call(slice(0, 8 - chunk)).past_key_values
        assert_close(call(slice(8 - chunk, 8), cache).logits.numpy(), wanted)


@pytest.mark.parametrize("family", [*ROTARY, "ChatGLMv2", "QWen"])
def test_positions_past_the_maximum(family):
    """Rotary attention depends only on distances, so a shift changes nothing."""
    short = {"max_position_embeddings": 4, "max_sequence_length": 4}
    wanted = plain(family)
    with vl.retrofit():
        assert_close(logits(tiny.build(family, **short)), wanted)
        shifted = logits(tiny.build(family, **short), position_ids=np.stack([ORDER + 40] * 2))
    np.testing.assert_allclose(shifted, wanted, atol=1e-4 * np.abs(wanted).max())


@pytest.mark.parametrize(
    "scaling",
    [{"rope_scaling": LLAMA_3}, {"rope_scaling_type": "linear", "rope_scaling_factor": 2.0}],
    ids=["llama3", "linear"],
)
def test_a_scaled_table_grows_with_its_scaling(scaling):
    wanted = plain("Llama", options=scaling)
    with vl.retrofit():
        assert_close(logits(tiny.build("Llama", max_position_embeddings=2, **scaling)), wanted)


@ON_THE_NPU
@pytest.mark.ranks(1, initialize=False, emulate="xpu")
@pytest.mark.parametrize("family", ["Llama", "Qwen2", "Gemma"])
def test_a_table_is_exact_under_auto_cast_and_tf32(family):
    with vl.retrofit():
        model = tiny.build(family)
        table = next(m.rotary_emb for m in model.sublayers() if hasattr(m, "rotary_emb"))
        with paddle.amp.auto_cast(dtype="bfloat16"):
            cos, _ = table(paddle.ones([1]), seq_len=5000)
    np.testing.assert_allclose(cos.numpy()[0, :, 0, 0], np.cos(np.arange(5000)), atol=1e-3)


def test_a_table_that_cannot_grow_refuses():
    table = tiny.build("Yuan", max_position_embeddings=4).yuan.layers[0].self_attn.rotary_emb
    with vl.retrofit(), pytest.raises(UsageError, match=r"reach 7.*only 4 rows"):
        table(paddle.ones([1]), seq_len=8)


def test_a_sequence_is_not_cut_for_a_model_that_would_not_join_it(tmp_path):
    with vl.retrofit():
        with pytest.raises(UnsupportedError, match="qwen2 ignores sep_parallel_degree"):
            tiny.build("Qwen2", sep_parallel_degree=2)
        arguments = TrainingArguments(str(tmp_path), device="cpu", max_steps=1, report_to=[])
        trainer = Trainer(tiny.build("Llama"), args=arguments, train_dataset=[{"input_ids": ORDER}])
        arguments.sep_parallel_degree = 2
        with pytest.raises(UsageError, match="Set it in the config too"):
            trainer.train()


def test_a_family_that_ignores_context_parallel_is_refused():
    with vl.retrofit(), pytest.raises(UnsupportedError, match="ignores context_parallel_degree"):
        tiny.build("Qwen2", context_parallel_degree=2)


@pytest.mark.parametrize("family", ["Llama", "Qwen2"])
def test_refined_recompute_gives_the_plain_gradients(family):
    def gradients(**options):
        model = tiny.build(family, use_flash_attention=True, **options)
        if options:
            model.recompute_enable()
        tiny.loss_of(family, model).backward()
        return tiny.gradients(model)

    with vl.retrofit():
        wanted, found = gradients(), gradients(recompute=True, refined_recompute={"flash_attn": -1})
    for name, values in wanted.items():
        assert_close(found[name], values)


@pytest.mark.ranks(2, initialize=False, retrofit=True)
@pytest.mark.parametrize("safetensors", [False, True])
@pytest.mark.parametrize("is_saved_fused", [False, True])
@pytest.mark.parametrize("family", ["QWen", "Qwen2Moe"])
def test_a_folder_loads_fused_or_not(family, is_saved_fused, safetensors, tmp_path):
    vl.mpu.destroy_model_parallel()
    model = tiny.build(family, fuse_attention_ffn=is_saved_fused)
    model.save_pretrained(str(tmp_path), safe_serialization=safetensors, is_main_process=True)
    wanted, other = logits(model), {"dtype": "float32", "fuse_attention_ffn": not is_saved_fused}
    assert_close(logits(type(model).from_pretrained(str(tmp_path), **other)), wanted)
    vl.mpu.initialize_model_parallel(2)
    split = tiny.split(tensor_parallel_output=False)
    assert_close(logits(type(model).from_pretrained(str(tmp_path), **other, **split)), wanted)


def test_weights_under_other_names_are_refused(tmp_path):
    model = tiny.build("Mistral")
    model.save_pretrained(str(tmp_path))
    state = {name.replace("up_proj", "w3"): x for name, x in model.state_dict().items()}
    paddle.save(state, str(tmp_path / "model_state.pdparams"))
    with vl.retrofit(), pytest.raises(CheckpointError, match=r"no .*up_proj.weight.*w3.weight"):
        type(model).from_pretrained(str(tmp_path), dtype="float32")


def test_a_folder_without_an_adapter_is_refused(tmp_path):
    LoRAConfig(target_modules=[".*q_proj"], r=2).save_pretrained(str(tmp_path))
    with vl.retrofit(), pytest.raises(CheckpointError, match="would start afresh"):
        LoRAModel.from_pretrained(tiny.build("Llama"), str(tmp_path))


@pytest.mark.parametrize("way", ["from_config", "default dtype", "from_pretrained", "lazily"])
def test_a_16_bit_model_is_float32_on_the_cpu(way, tmp_path):
    kind, wanted = tiny.model_class("Llama"), tiny.build("Llama").astype("bfloat16")
    wanted.save_pretrained(str(tmp_path), safe_serialization=True)
    with vl.retrofit():
        if way == "from_config":
            model = kind._from_config(tiny.configure("Llama"), dtype="bfloat16")
        elif way == "default dtype":
            paddle.set_default_dtype("bfloat16")
            model = kind(tiny.configure("Llama"))
        else:
            model = kind.from_pretrained(str(tmp_path), low_cpu_mem_usage=way == "lazily")
            assert_close(logits(model), logits(wanted.astype("float32")))
        assert "bfloat16" in [entry["subject"] for entry in vl.explain().to_dict()["fallbacks"]]
    assert {p.dtype for p in model.parameters()} == {paddle.float32}
    assert model.config.dtype == paddle.get_default_dtype() == "float32"
