"""The `patches` command."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import pytest

from vendor_layers.cli import patches
from vendor_layers.errors import VendorLayersError

SAMPLE = str(Path(__file__).with_name("sample_table.json"))


@pytest.fixture
def run(capsys):
    def run(*words):
        parser = argparse.ArgumentParser()
        patches.add_arguments(parser)
        assert patches.run(parser.parse_args(words)) == 0
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", "active inactive inactive undecided inactive"),
        ("--set fused=True --device NPU:0", "overridden active undecided active inactive"),
        ("--set mode=fast trace=1 --set device=cpu", "overridden active inactive inactive active"),
        ("--set fused=FALSE trace=off", "active inactive inactive undecided inactive"),
    ],
)
def test_statuses(run, words, expected):
    report = json.loads(run(SAMPLE, "--json", *words.split()))
    assert [patch["status"] for patch in report["patches"]] == expected.split()


def test_report_gives_reasons(run):
    report = run("--set", "fused=1", SAMPLE)
    assert "(by vendor.fast.two)" in report
    assert "(needs a call to is_big: not is_big(args))" in report
    assert "(false: args.trace)" in report
    assert report.endswith("read as false: mode, trace\n")


def test_default_is_our_tables(run, monkeypatch, tmp_path):
    monkeypatch.setattr(patches, "_OUR_TABLES", tmp_path / "absent")
    assert run() == "No patches.\n"
    monkeypatch.setattr(patches, "_OUR_TABLES", Path(SAMPLE).parent)
    assert run() == run(SAMPLE)


@pytest.mark.parametrize(
    ("words", "message"), [(["--set", "fused"], "key=value"), (["absent.json"], "Cannot read")]
)
def test_mistakes(run, words, message):
    with pytest.raises(VendorLayersError, match=message):
        run(*words)


def test_imports_nothing_that_the_table_names(tmp_path):
    patch = {
        "patch_import": "wave.open",
        "condition": ["device == 'cpu'", "rgb_to_hls(args)"],
        "condition_import": ["colorsys.rgb_to_hls"],
    }
    (tmp_path / "t.json").write_text(json.dumps({"paddle.matmul": [patch]}))
    script = f"""
import argparse, sys
from vendor_layers.cli import patches
parser = argparse.ArgumentParser()
patches.add_arguments(parser)
patches.run(parser.parse_args([{str(tmp_path / "t.json")!r}]))
print({{"paddle", "wave", "colorsys"}} & set(sys.modules))
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "undecided" in output
    assert output.endswith("set()\n")
