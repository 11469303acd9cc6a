import json
from pathlib import Path

import pytest
import ranks
from published import folder_of

REFERENCE = json.loads((ranks.TESTS / "reference" / "smollm2.json").read_text())


@pytest.fixture(scope="module")
def smollm2():
    return folder_of(REFERENCE["model"])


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


def test_a_missing_model_is_one_message():
    with pytest.raises(SystemExit, match="no/such/folder is no folder"):
        folder_of("no/such/folder")  # not a valid name on the hub, so nothing is fetched
