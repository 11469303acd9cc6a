"""Published models on three ranks: in, adapted, and out again to peft and transformers."""

import numpy as np
import peft
import pytest
import ranks
from judges import loaded, logits

from vendor_layers.models import folder_of


@pytest.mark.exhaustive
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
