"""`from_pretrained` puts large weights into the backend's memory, where they act as any others."""

import copy
import gc
import json

import numpy as np
import paddle
import pytest
from meshes import FOUR, ME, use_mesh
from paddle.distributed.sharding import group_sharded_parallel
from safetensors.numpy import save_file

import vendor_layers as vl
from vendor_layers import checkpoint, lora, models
from vendor_layers.errors import CheckpointError
from vendor_layers.resolver import resolve

WIDTH, IDS = 256, [[1, 2, 3, 4, 5]]
CONFIG = {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 4}
CONFIG |= dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size"), WIDTH)
forms = pytest.mark.parametrize("form", [None, "bfloat16", "int8", "nf4"])


def written(folder, seed=0, **changes):
    block = [f"self_attn.{name}_proj" for name in "qkvo"]
    block += "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"
    block += "input_layernorm", "post_attention_layernorm"
    names = ["model.embed_tokens", *(f"model.layers.0.{name}" for name in block)]
    draws, weights = np.random.default_rng(seed), {}
    for name in (*names, "model.norm", "lm_head"):
        values = draws.normal("norm" in name, 0.1, [WIDTH] * (2 - ("norm" in name)))
        weights[f"{name}.weight"] = changes.get(name, values.astype("float32"))
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def in_paddles_memory(folder, form=None):
    model = models.CausalLM(models.read_config(folder))
    checkpoint.load(folder, model if form is None else vl.quantize(model, form))
    return model.eval()


def assert_alike(model, other):
    np.testing.assert_allclose(model(IDS).numpy(), other(IDS).numpy(), atol=1e-5)
    assert model.generate(IDS, 3) == other.generate(IDS, 3)


def trained(model, level=None):
    optimizer = paddle.optimizer.AdamW(0.01, parameters=model.parameters(), epsilon=1e-3)
    if level:
        _, optimizer, _ = group_sharded_parallel(model, optimizer, level, segment_size=0)
    model.forward_backward([(IDS, IDS)])
    optimizer.step()
    return model


@forms
def test_a_load_writes_all_of_that_memory_or_none(form, tmp_path, monkeypatch):
    backend, given = type(resolve().backend), []
    offer = backend.weight_memory
    monkeypatch.setattr(backend, "weight_memory", lambda *a: given.extend(offer(*a)) or given)
    model = models.from_pretrained(first := written(tmp_path / "first"), form)
    places = [x.data_ptr() for x in given if x is not None]
    given.clear()
    gc.collect(0)
    # The fault is in the last weight to be read.
    damaged = written(tmp_path / "damaged", 1, lm_head=np.zeros([WIDTH] * 2, "int32"))
    with pytest.raises(CheckpointError, match="lm_head"):
        checkpoint.load(damaged, model)
    assert_alike(model, in_paddles_memory(first, form))
    twin = copy.deepcopy(model)
    checkpoint.load(second := written(tmp_path / "second", 1), model)
    assert_alike(model, in_paddles_memory(second, form))
    assert_alike(twin, in_paddles_memory(first, form))
    assert [p.data_ptr() for p in model.parameters() if p.ndim > 1 and p.size > 4096] == places


def test_it_can_be_trained_quantised_and_merged(tmp_path):
    folder = written(tmp_path / "model")
    pair = models.from_pretrained(folder), in_paddles_memory(folder)
    for change in (
        trained,
        lambda model: vl.quantize(model, "int8"),
        lambda model: lora.merge(trained(lora.attach(model, "all-linear"))),
    ):
        for model in pair:
            vl.mpu.model_parallel_manual_seed(0)
            change(model)
        assert_alike(*pair)


@FOUR
@pytest.mark.parametrize("level", ["os_g", "p_g_os"])
def test_it_can_be_split_and_sharded(level, shared_path):
    use_mesh(tensor=2, sharding=2)
    if ME == 0:
        written(shared_path / "model")
    paddle.distributed.barrier()
    folder = shared_path / "model"
    wanted = trained(in_paddles_memory(folder))
    assert_alike(trained(models.from_pretrained(folder), level), wanted)
