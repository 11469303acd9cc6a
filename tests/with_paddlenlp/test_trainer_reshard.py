"""A real Trainer checkpoint of degree 2, resharded offline, resumes with the same losses."""

import functools
import json
from pathlib import Path

import pytest
import ranks

from vendor_layers import cli

SCRIPT = Path(__file__).with_name("trainer_reshard_ranks.py")
MODELS = ("llama-fused", "llama", "qwen2-fused", "qwen2-tied")

pytestmark = [
    pytest.mark.parametrize("degree", [1, pytest.param(4, marks=pytest.mark.exhaustive)]),
    pytest.mark.parametrize("name", MODELS),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("trainer")


@functools.cache
def losses(folder, degree):
    if degree != 2:
        losses(folder, 2)
        for name in MODELS:
            source, target = (
                folder / name / p for p in ("run-2/checkpoint-3", f"resharded-{degree}")
            )
            assert cli.main(["reshard", str(source), str(target), "--degree", str(degree)]) == 0
    # Degree 1 runs PaddleNLP as it is. It cannot run tensor parallel on the CPU by itself.
    ranks.run(SCRIPT, degree, folder, retrofit=degree > 1)
    return json.loads((folder / f"{degree}.json").read_text())


def test_trainer_resumes_with_the_same_losses(folder, name, degree):
    unbroken = losses(folder, 2)[name]["trainer"]
    assert len(unbroken) == 5
    # The fourth loss tests the weights; the fifth, the moments and the learning rate too.
    assert losses(folder, degree)[name]["trainer"] == pytest.approx(unbroken[3:], rel=1e-5)


def test_our_format_moves_a_paddlenlp_model_between_degrees(folder, name, degree):
    expected = losses(folder, 2)[name]["ours"]
    assert losses(folder, degree)[name]["ours"] == pytest.approx(expected, rel=1e-5)
