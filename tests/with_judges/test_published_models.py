"""Published models on three ranks: in, adapted, and out again to peft and transformers."""

import numpy as np
import peft
import pytest
import ranks
import torch
import transformers
from judges import SMOLLM2, in_nf4, loaded, logits
from published import folder_of


@pytest.mark.parametrize("options", [[], ["--quantize", "nf4"]], ids=["lora", "qlora"])
def test_the_fine_tuning_example(tmp_path, options):
    text, folder = ranks.TESTS.parent / "LICENSE", folder_of(SMOLLM2)
    options = [*options, "--out", tmp_path, "--steps", 2, "--length", 16, "--learning-rate", 2e-3]
    ranks.run(ranks.EXAMPLES / "finetune.py", 3, SMOLLM2, text, *options)
    ids, ours = (np.load(tmp_path / "sample.npz")[key] for key in ("ids", "logits"))
    base = loaded(folder, dtype=torch.float32)
    for weight in base.parameters() if "nf4" in options else ():
        weight.data = in_nf4(weight.data) if weight.ndim == 2 else weight.data
    assert np.abs(logits(base, ids)[-1] - ours).max() > 0.1
    for model in (
        peft.PeftModel.from_pretrained(base, tmp_path / "adapter"),
        loaded(tmp_path / "merged"),
    ):
        np.testing.assert_allclose(logits(model, ids)[-1], ours, rtol=0, atol=1e-3)
    tokenizers = map(transformers.AutoTokenizer.from_pretrained, (folder, tmp_path / "merged"))
    assert len({(tuple(t.encode("A lighthouse")), t.chat_template) for t in tokenizers}) == 1


def test_gpt2_in_plain_layers(tmp_path):
    folder, ids = folder_of("distilbert/distilgpt2"), [464, 46371, 28107, 373, 257]
    ranks.run(ranks.TESTS / "with_judges" / "gpt2_on_ranks.py", 3, folder, tmp_path, *ids)
    before, after = np.load(tmp_path / "logits.npy")
    assert np.abs(before - after).max() > 0.1
    adapted = peft.PeftModel.from_pretrained(loaded(folder), tmp_path / "adapter")
    for model, ours in (
        (loaded(folder), before),
        (adapted, after),
        (loaded(tmp_path / "out"), after),
    ):
        np.testing.assert_allclose(logits(model, ids), ours, rtol=0, atol=1e-3)
