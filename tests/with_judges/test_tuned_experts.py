"""Experts' adapters, codes and padding, as peft, transformers and bitsandbytes have them."""

import json

import numpy as np
import paddle
import peft
import pytest
import torch
import transformers
import tuning
from judges import in_nf4, loaded, logits
from safetensors.numpy import save_file
from tuning import packed, prose, trained, write_rows

from vendor_layers import checkpoint, lora, models
from vendor_layers.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
SIZES = {key: value for key, value in tuning.CONFIG.items() if key[0] not in "am"}
SIZES |= {"initializer_range": 0.2, "num_experts_per_tok": 2}
EXPERTS = {"num_experts": 3, "moe_intermediate_size": 8}
FAMILIES = {
    "mixtral": {"num_local_experts": 3},
    "qwen3_moe": EXPERTS | {"head_dim": 4, "mlp_only_layers": [0]},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 8},
}
IDS = np.random.default_rng(0).integers(3, 290, 12)


def written(folder, family, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | options)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def assert_same(ours, theirs):
    with paddle.no_grad():
        found = (
            ours(IDS[None]).numpy()[0] if isinstance(ours, models.CausalLM) else logits(ours, IDS)
        )
    np.testing.assert_allclose(found, logits(theirs, IDS), rtol=0, atol=1e-4)


def assert_merges_offline(adapter, base, out):
    assert main(["export", str(adapter), str(out), "--like", str(base)]) == 0
    assert_same(loaded(out), peft.PeftModel.from_pretrained(loaded(base), adapter))


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_finetune_tunes_quantised_experts(family, tmp_path):
    tuning.write_tokenizer(folder := written(tmp_path / "model", family))
    data = write_rows(tmp_path / "a.jsonl", [{"text": prose(3 + n, n)} for n in range(10)])
    given = folder, data, (out := tmp_path / "out")
    options = "--quantize nf4 --steps 3 --learning-rate 0.02 --lora-dropout 0.1"
    held_out, base = packed(*given, options)[1], loaded(folder)
    assert trained(*given, options, must_stop=lambda: True) is None
    before, *_, after = (entry.get("held_out_loss") for entry in trained(*given, options))
    assert abs(before - after) > 0.01
    for name, weight in base.named_parameters():
        if weight.ndim == 3:
            weight.data = torch.stack([in_nf4(matrix) for matrix in weight.data])
        elif weight.ndim == 2 and not name.endswith("gate.weight"):
            weight.data = in_nf4(weight.data)
    adapted = peft.PeftModel.from_pretrained(base, out / "adapter")
    ups = {name: p for name, p in adapted.named_parameters() if "lora_B" in name}
    assert all(up.any() for up in ups.values()) and any("experts" in name for name in ups)
    ((ids, labels),) = held_out
    for model in (adapted, loaded(out / "merged")):
        loss = model(torch.tensor([ids]), labels=torch.tensor([labels])).loss
        assert loss.item() == pytest.approx(after, abs=1e-4)
    assert_merges_offline(out / "adapter", folder, tmp_path / "offline")


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("qwen2_moe", {"target_modules": "all-linear"}),
        ("mixtral", {"target_modules": [], "target_parameters": ["1.mlp.experts.gate_up_proj"]}),
    ],
)
def test_an_adapter_that_peft_wrote_comes_and_goes(family, targets, tmp_path):
    folder, config = written(tmp_path / "model", family), peft.LoraConfig(r=2, **targets)
    theirs = peft.get_peft_model(loaded(folder), config)
    for name, parameter in theirs.named_parameters():
        parameter.data += torch.randn_like(parameter) * 0.05 * ("lora_" in name)
    theirs.save_pretrained(tmp_path / "theirs")
    ours = lora.load(tmp_path / "theirs", models.from_pretrained(folder))
    assert_same(ours, theirs)
    lora.save(tmp_path / "ours", ours, base_model=folder)
    assert_same(ours, peft.PeftModel.from_pretrained(loaded(folder), tmp_path / "ours"))
    checkpoint.export(tmp_path / "exported", ours, like=folder)
    assert_same(loaded(tmp_path / "exported"), theirs)
    assert_merges_offline(tmp_path / "theirs", folder, tmp_path / "offline")


def test_an_adapter_for_each_experts_own_layers_as_in_transformers_4(tmp_path):
    folder, draws, factors = written(tmp_path / "model", "mixtral"), np.random.default_rng(0), {}
    for layer in (f"model.layers.{n}.block_sparse_moe" for n in range(2)):
        sizes = {"gate": (24, 3)}
        for expert in (f"experts.{number}" for number in range(3)):
            sizes |= {f"{expert}.w1": (24, 16), f"{expert}.w3": (24, 16), f"{expert}.w2": (16, 24)}
        for name, (inputs, outputs) in sizes.items():
            for side, shape in ("A", (2, inputs)), ("B", (outputs, 2)):
                key = f"base_model.model.{layer}.{name}.lora_{side}.weight"
                factors[key] = draws.normal(0, 0.1, shape).astype("float32")
    (adapter := tmp_path / "adapter").mkdir()
    save_file(factors, adapter / "adapter_model.safetensors", {"format": "pt"})
    config = {"peft_type": "LORA", "r": 2, "target_modules": ["w1", "w2", "w3", "gate"]}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    theirs = peft.PeftModel.from_pretrained(loaded(folder), adapter)
    assert np.abs(logits(theirs, IDS) - logits(loaded(folder), IDS)).max() > 0.01
    assert_same(lora.load(adapter, models.from_pretrained(folder)), theirs)


def test_the_balancing_loss_leaves_out_what_an_attention_mask_would(tmp_path):
    folder = written(tmp_path, "mixtral", output_router_logits=True, router_aux_loss_coef=1.0)
    ids, is_real = IDS.reshape(2, 6), np.arange(6) < [[6], [2]]
    labels = np.where(is_real, ids, -100)
    given = {"attention_mask": torch.tensor(is_real).long(), "labels": torch.tensor(labels)}
    wanted = loaded(folder)(torch.tensor(ids), **given).loss.item()
    assert models.from_pretrained(folder)(ids, labels).item() == pytest.approx(wanted, abs=1e-5)
