"""retrofit() with Paddle alone."""

import json
import sys
import types
import warnings
from pathlib import Path

import paddle
import pytest
import snapshots
from paddle.distributed.fleet.layers.mpu import mp_ops

import vendor_layers
from vendor_layers import cli

TABLES = Path(vendor_layers.__file__).parent / "integrations"


def test_undo_restores_every_attribute():
    before = snapshots.take("paddle")
    with vendor_layers.retrofit():
        changed = snapshots.changed(before)
        assert len(changed) > len(json.loads((TABLES / "paddle.json").read_text()))
        assert "paddle.distributed.collective._c_identity" in changed  # a copy
    assert snapshots.changed(before) == []


def test_two_calls_patch_once_and_both_must_be_undone():
    original = mp_ops._c_identity
    with vendor_layers.retrofit():
        patched = mp_ops._c_identity
        with vendor_layers.retrofit():
            assert mp_ops._c_identity is patched
        assert mp_ops._c_identity is patched is not original
    assert mp_ops._c_identity is original


def test_explain_lists_what_was_patched():
    target = "paddle.distributed.fleet.layers.mpu.mp_ops._c_concat"
    with vendor_layers.retrofit():
        report = vendor_layers.explain()
    statuses = {patch["target"]: patch["status"] for patch in report.to_dict()["patches"]}
    assert statuses[target] == "applied"
    assert statuses["paddlenlp.transformers.linear_utils.Linear"] == "pending"
    assert f"applied  {target}" in str(report)
    assert "in paddlenlp, until their modules are imported" in str(report)
    assert target not in str(vendor_layers.explain())


def test_the_patches_command_shows_our_tables(capsys):
    assert cli.main(["patches", "--json"]) == 0
    patches = json.loads(capsys.readouterr().out)["patches"]
    libraries = {patch["target"].partition(".")[0] for patch in patches}
    assert libraries == {"paddle", "paddlenlp", "paddleformers", "safetensors"}
    # The command neither looks for a device nor calls a table's functions.
    for patch in patches:
        must_wait = (patch.get("reason") or "").startswith(("needs device: ", "needs a call to "))
        assert patch["status"] == ("undecided" if must_wait else "active"), patch


def test_a_tested_version_does_not_warn():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        vendor_layers.retrofit().undo()
    assert [str(w.message) for w in caught if "tested" in str(w.message)] == []


def test_an_untested_paddle_warns(monkeypatch):
    monkeypatch.setattr(paddle, "__version__", "9.1.0")
    with pytest.warns(UserWarning, match=r"tested with paddle .*3\.3\.1, but 9\.1\.0"):
        vendor_layers.retrofit().undo()


def test_an_untested_library_warns_before_it_is_imported(tmp_path, monkeypatch):
    record = tmp_path / "paddlenlp-2.8.1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: paddlenlp\nVersion: 2.8.1\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.warns(UserWarning, match=r"paddlenlp 3\.0\.0b4, but 2\.8\.1"):
        vendor_layers.retrofit().undo()


def test_a_library_without_our_targets_leaves_nothing_patched(monkeypatch):
    library = types.ModuleType("paddlenlp")
    library.__version__ = "0.1"
    monkeypatch.setitem(sys.modules, "paddlenlp", library)
    original = mp_ops._c_identity
    with (
        pytest.warns(UserWarning, match="but 0.1 is installed"),
        pytest.raises(
            vendor_layers.VendorLayersError, match=r"paddlenlp\.\w+.*Nothing was applied"
        ),
    ):
        vendor_layers.retrofit()
    assert mp_ops._c_identity is original
