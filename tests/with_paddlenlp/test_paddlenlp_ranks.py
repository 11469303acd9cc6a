"""PaddleNLP on real ranks. Without PaddleNLP these fail: they never skip."""

import pickle
from pathlib import Path

import nlp_smollm2
import pytest
import ranks
import tiny_models as tiny
from paddlenlp.transformers import LlamaForCausalLM

import vendor_layers
from vendor_layers.models import folder_of

HERE = Path(__file__).parent
# The smallest model inside the limits of MC2 and of the NPU's rotary kernel.
WIDE = {
    "hidden_size": 512,
    "intermediate_size": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "num_hidden_layers": 1,
}


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.exhaustive
def test_sequence_parallel_reaches_mc2_on_the_emulated_npu(order, tmp_path):
    models = [(family, WIDE | extra) for family in tiny.FAMILIES for extra in ({}, {"lora": {}})]
    cases = [(name, options, tiny.step(tiny.build(name, **options))) for name, options in models]
    reference = tmp_path / "reference.pickle"
    reference.write_bytes(pickle.dumps(cases))
    env = {"FLAGS_NPU_MC2": "1", "FLAGS_npu_jit_compile": "0", "VENDOR_LAYERS_NPU_CHIP": "a2"}
    outcome = ranks.run(HERE / "nlp_on_npu.py", 2, order, reference, emulate="npu", env=env)
    assert [text.count("matched") for text in outcome.stdout] == [4, 4]


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    """The model at degree 1, and the folder in which PaddleNLP has left its converted weights."""
    folder = tmp_path_factory.mktemp("smollm2")
    source = folder_of("HuggingFaceTB/SmolLM2-135M-Instruct")
    for name in ("config.json", "generation_config.json", "model.safetensors"):
        (folder / name).symlink_to((source / name).resolve())
    with vendor_layers.retrofit():
        model = LlamaForCausalLM.from_pretrained(
            str(folder), convert_from_torch=True, dtype="float32"
        )
    saved = tmp_path_factory.mktemp("saved")
    model.save_pretrained(str(saved))
    yield model, saved
    for weights in (*folder.glob("*.pdparams"), *saved.glob("*.pdparams")):
        weights.unlink()


def test_smollm2_in_one_process(smollm2):
    with vendor_layers.retrofit():
        nlp_smollm2.assert_reference_tokens(smollm2[0])


@pytest.mark.exhaustive
def test_smollm2_at_degree_three(smollm2):
    outcome = ranks.run(HERE / "nlp_smollm2.py", 3, smollm2[1])
    assert all("matched" in text for text in outcome.stdout)
