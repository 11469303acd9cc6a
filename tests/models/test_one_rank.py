"""What a caller sees of a model: its inputs, its losses, its configuration and its refusals."""

import dataclasses
import json

import numpy as np
import paddle
import pytest
import tuning
from safetensors.numpy import load_file, save_file
from tiny_models import CONFIGS, GEMMA_LIKE, PLAIN, filled, rows

from vendor_layers import VendorLayersError, lora, models
from vendor_layers.models import registry

SIZES = {"vocab_size": 9, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}


def read(folder, **stored):
    stored = {"model_type": "llama", "num_key_value_heads": 2} | SIZES | stored
    (folder / "config.json").write_text(json.dumps(stored))
    return models.read_config(folder)


def summed_loss(logits, labels):
    logits, labels = logits[:, :-1].astype("float64"), labels[:, 1:]
    losses = (
        np.logaddexp.reduce(logits, -1)
        - np.take_along_axis(logits, labels.clip(0)[..., None], -1)[..., 0]
    )
    return losses[labels != -100].sum(), (labels != -100).sum()


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_packed_row_is_its_documents_one_at_a_time(kind):
    model, (ids, labels, _) = filled(CONFIGS[kind]), rows(1, 12)
    segments, cuts = [[7] * 4 + [0] * 7 + [7]], [4, 11]  # the second is long for LongRoPE
    alone = [model(part).numpy() for part in np.split(ids, cuts, 1)]
    packed = model(paddle.to_tensor(ids), segment_ids=paddle.to_tensor(segments)).numpy()
    np.testing.assert_allclose(packed, np.concatenate(alone, 1), atol=1e-5)
    wanted = np.sum([*map(summed_loss, alone, np.split(labels, cuts, 1))], 0)
    found = model.loss_sum(ids, labels, segment_ids=segments)
    assert [x.item() for x in found] == pytest.approx(wanted, rel=1e-5)


def test_a_batch_with_nothing_to_learn_has_a_loss_of_zero():
    model, (ids, _, _) = filled(PLAIN), rows()
    assert model.forward_backward([(ids, np.full_like(ids, -100))]).item() == 0
    assert not any(p.grad.numpy().any() for p in model.parameters())


def test_an_adapter_of_the_head_counts_in_the_logits_and_the_loss():
    model, (ids, labels, _) = filled(PLAIN), rows()
    before = model(ids).numpy()
    lora.attach(model, ["lm_head"])
    model.lm_head.lora_B.set_value(paddle.randn(model.lm_head.lora_B.shape))
    total, count = summed_loss(logits := model(ids).numpy(), labels)
    assert np.abs(logits - before).max() > 0.1
    assert model(ids, labels).item() == pytest.approx(total / count, rel=1e-5)


@pytest.mark.parametrize("setting", ["attention_dropout", "residual_dropout"])
def test_dropout_is_for_training_only(setting):
    model, plain = filled(dataclasses.replace(GEMMA_LIKE, **{setting: 0.5})), filled(GEMMA_LIKE)
    ids = rows()[0]
    assert model.generate(ids, 4) == plain.generate(ids, 4)
    assert np.abs(model(ids).numpy() - plain(ids).numpy()).max() > 0.1
    model.eval()
    np.testing.assert_array_equal(model(ids).numpy(), plain(ids).numpy())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model([1, 2]), r"integers of \[batch, sequence\]"),
        (lambda model: model([[1.0]]), "not float64"),
        (lambda model: model([[1, 2], [3]]), "differ in length"),
        (lambda model: model([[1, 29]]), "29"),
        (lambda model: model([[1, 2]], [[2]]), "the shape of the ids"),
        (lambda model: model([[1, 2]], segment_ids=[[0]]), "segment_ids must be"),
        (lambda model: model.loss_sum([[1, 2]], None), "needs labels"),
        (lambda model: model.forward_backward([]), "list of micro-batches"),
        (lambda model: model.generate([1, 2]), "each a list of ids"),
        (lambda model: model.generate(["text"]), "each a list of ids"),
        (lambda model: model.generate([[1], []]), "Prompt 1 is empty"),
        (lambda model: model.generate([[29]]), "from 0 to 28"),
        (lambda model: model.generate([[1]], temperature=float("nan")), "temperature"),
        (lambda model: model.generate([[1]], top_p=1.5), "top_p must be"),
        (lambda model: model.generate([[1]], -1), "max_new_tokens"),
    ],
)
def test_a_wrong_call_is_named(call, message):
    with pytest.raises(VendorLayersError, match=message):
        call(models.CausalLM(PLAIN))


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2' is not implemented. We have ernie4_5, gemma3_text, llama"),
        ({"rope_scaling": {"type": "dynamic"}}, "We have default, linear, llama3, yarn, longrope"),
        ({"rope_scaling": {"type": "linear"}}, "linear needs factor"),
        ({"rope_scaling": {"type": "linear", "factor": 0}}, "cannot have"),
        ({"rope_scaling": {"type": "yarn"}, "partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"full_attention": {}}}, "each layer type"),
        ({"rope_scaling": "linear"}, "wrong kind"),
        ({"rope_theta": -1}, "theta -1"),
        ({"hidden_act": "relu2"}, "We have silu, swish, gelu"),
        ({"quantization_config": {"quant_method": "awq"}}, "Take the unquantised model"),
        ({"is_causal": False}, "is_causal=False is not implemented"),
        ({"attention_bias": "false"}, "true or false"),
        ({"hidden_size": "8"}, "hidden_size"),
        ({"pad_token_id": [1]}, "pad_token_id must be"),
        ({"pad_token_id": 10**6}, "pad_token_id must be"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": "30"}, "must be a number"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"head_dim": 3}, "rotates pairs"),
        ({"model_type": "mixtral", "hidden_act": "gelu"}, "for experts"),
        ({"model_type": "mixtral", "router_jitter_noise": 0.1}, "router_jitter_noise"),
        ({"model_type": "phi3", "rope_scaling": {"type": "linear"}}, "default and longrope"),
        ({"model_type": "qwen2", "layer_types": ["chunked_attention"] * 2}, "sliding_attention"),
        ({"model_type": "qwen2", "layer_types": ["sliding_attention"] * 2}, "no sliding_window"),
        ({"model_type": "qwen3", "layer_types": ["full_attention"]}, "There are 2 layers"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_what_is_not_implemented_is_refused_in_one_line(tmp_path, stored, message):
    with pytest.raises(VendorLayersError, match=f"config.json.*{message}") as refusal:
        read(tmp_path, **stored)
    assert "\n" not in str(refusal.value)


def test_a_wrong_folder_is_named(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    for name, message in [
        ("no/such/folder", "There is no folder"),  # which is no hub name, so nothing is fetched
        (tmp_path / "adapter_config.json", "is a file"),
        (tmp_path, "It holds an adapter"),
    ]:
        with pytest.raises(VendorLayersError, match=message):
            models.from_pretrained(name)


def test_a_head_that_contradicts_the_tie_is_refused_with_a_remedy_that_works(tmp_path):
    folder = tuning.write_model(tmp_path / "model")
    head, weights = np.zeros([300, 24], "float32"), load_file(folder / "model.safetensors")
    save_file(weights | {"lm_head.weight": head}, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(VendorLayersError, match="set tie_word_embeddings to false"):
        models.from_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(tuning.CONFIG | {"tie_word_embeddings": False}))
    assert not models.from_pretrained(folder)([[1, 2]]).numpy().any()


def test_a_user_registers_a_family(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_families", {})

    @models.register_family("mine", rope_theta=7.0, scale=2.0, rms_norm_eps=0.5)
    def mine(stored):
        return {"embedding_scale": stored["scale"]}

    config = read(tmp_path, model_type="mine", scale=3.0)
    assert (config.embedding_scale, config.rope.theta, config.rms_norm_eps) == (3.0, 7.0, 0.5)


def test_experts_are_told_of_the_padding():
    model, (ids, _, _) = filled(CONFIGS["experts"]), rows(1, 9)
    wanted = model(ids[:, :4], ids[:, :4]).item()
    labels = np.where(np.arange(9) < 4, ids, -100)
    assert model(ids, labels, segment_ids=[[0] * 4 + [1] * 5]).item() == pytest.approx(wanted)
    masks = []
    model.model.layers[0].mlp.register_forward_pre_hook(lambda _, given: masks.append(given[1]))
    labels = [[-100, 1, -100, -100, 2, -100, -100, 3, -100]]
    model(ids, labels, segment_ids=[[0, 0, 0, 1, 1, 1, 1, 1, 1]])
    model.generate([[1, 2], [3]], 1)
    assert [mask.tolist() for mask in masks] == [[1, 1, 0, 1, 1, 1, 1, 1, 0], [1, 1, 0, 1]]
