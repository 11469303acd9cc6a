import json
import subprocess
import sys
from pathlib import Path

import pytest
import ranks
from huggingface_hub import snapshot_download

REFERENCE = json.loads((ranks.TESTS / "reference" / "smollm2.json").read_text())


@pytest.fixture(scope="module")
def smollm2():
    return snapshot_download(REFERENCE["model"], allow_patterns=["*.json", "model.safetensors"])


@pytest.mark.parametrize("count", [1, 2, 3])
def test_smollm2_gives_the_reference_tokens(smollm2, count):
    prompts = json.dumps([case["input_ids"] for case in REFERENCE["cases"]])
    script, strict = Path(__file__).with_name("smollm2_tokens.py"), {"VENDOR_LAYERS_STRICT": "1"}
    for output in ranks.run(script, count, smollm2, prompts, env=strict).stdout:
        result = json.loads(output)
        assert result["tokens"] == [case["greedy_ids"] for case in REFERENCE["cases"]]
        assert result["parameters"] == pytest.approx(134.5e6 / count, rel=0.1)
        assert result["report"]["operations"]["matmul"]["calls"] > 0


def test_generate_prints_the_reference_text(smollm2):
    case = REFERENCE["cases"][0]
    arguments = case["prompt"], "--model", smollm2, "--tokens", 16
    outcome = ranks.run(ranks.EXAMPLES / "generate.py", 2, *arguments)
    assert outcome.stdout == [case["prompt"] + case["greedy_text"] + "\n", ""]


def test_the_demo_shows_two_curves_that_agree():
    command = [sys.executable, ranks.EXAMPLES / "demo.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "backend  cpu" in done.stdout
    assert "The curves agree" in done.stdout
