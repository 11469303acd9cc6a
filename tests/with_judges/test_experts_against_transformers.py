"""Tiny Mixtral and Qwen2-MoE models that transformers wrote, at expert degree 3."""

import functools
import json
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

SIZES = {
    "vocab_size": 37,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.3,
}
# Neither number of experts divides, and Qwen's experts are square when fused.
FAMILIES = {
    "Mixtral": {"num_local_experts": 4},
    "Qwen2Moe": {
        "num_experts": 5,
        "moe_intermediate_size": 8,
        "shared_expert_intermediate_size": 7,
    },
}
IDS = np.random.default_rng(0).integers(0, 37, [3, 8])
_folder = functools.cache(tempfile.TemporaryDirectory)


@functools.cache
def written_by_transformers():
    """Before the launch, so that no rank imports PyTorch. Gradients are saved as weights are."""
    import torch
    import transformers

    torch.manual_seed(0)
    for family, options in FAMILIES.items():
        config = getattr(transformers, f"{family}Config")(**SIZES, **options)
        model = getattr(transformers, f"{family}ForCausalLM")(config)
        folder, ids = Path(_folder().name, family), torch.tensor(IDS)
        for parameter in (p for p in model.parameters() if p.ndim == 1):
            parameter.data += torch.randn_like(parameter) / 4
        model.save_pretrained(folder / "weights")
        model.save_pretrained(folder / "stacked", save_original_format=False)
        logits = model(ids[:, :-1]).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()).backward()
        save_file({"logits": logits.detach().numpy()}, folder / "logits.safetensors")
        for parameter in model.parameters():
            parameter.data = parameter.grad
        model.save_pretrained(folder / "gradients")
    return {"WRITTEN_BY_TRANSFORMERS": _folder().name}


def tensors(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.ranks(3, initialize=False, env=written_by_transformers)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("form", ["weights", "stacked"])
def test_logits_gradients_and_export(family, form, shared_path):
    import llama
    import paddle

    import vendor_layers as vl
    from vendor_layers import checkpoint, mpu

    mpu.initialize_model_parallel(expert_parallel_size=3)
    folder, rank = Path(os.environ["WRITTEN_BY_TRANSFORMERS"], family), mpu.get_data_parallel_rank()
    model = llama.Llama.from_pretrained(folder / form)
    assert len(model.model.layers[0].mlp.experts.down_proj) < 3
    reducer, ids = mpu.GradientReducer(model), paddle.to_tensor(IDS[rank : rank + 1])
    logits = llama.logits_of(model.config, model.model(ids[:, :-1]), model.head_weight)
    wanted = load_file(folder / "logits.safetensors")["logits"][rank]
    np.testing.assert_allclose(logits.numpy(), wanted, rtol=0, atol=2e-5)
    mpu.vocab_parallel_cross_entropy(logits, ids[0, 1:]).mean().backward()
    reducer.finish()
    assert vl.explain().to_dict()["operations"]["grouped_matmul"]["calls"]

    checkpoint.export(shared_path / "weights", model, like=folder / form, progress=False)
    found, wanted = tensors(shared_path / "weights"), tensors(folder / form)
    assert any(".experts.3." in name for name in wanted) == (form == "weights")
    assert found.keys() == wanted.keys()
    assert all(np.array_equal(found[name], wanted[name]) for name in wanted)
    assert json.loads((shared_path / "weights/config.json").read_text())["num_experts_per_tok"] == 2

    for parameter in model.parameters():
        parameter.set_value(parameter.grad)
    checkpoint.export(shared_path / "gradients", model, like=folder / "weights", progress=False)
    found = tensors(shared_path / "gradients")
    for name, values in tensors(folder / "gradients").items():
        np.testing.assert_allclose(found[name], values, rtol=0, atol=3e-6, err_msg=name)
