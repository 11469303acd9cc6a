"""Variables that look like ours, but that nothing reads."""

import re
import warnings
from pathlib import Path

import plugins
import pytest

import vendor_layers as vl
from vendor_layers import resolver
from vendor_layers.core import settings
from vendor_layers.errors import UsageError
from vendor_layers.launch import launch


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("VENDOR_LAYERS_STRCIT", "STRICT"),
        ("VENDOR_LAYER_STRICT", "STRICT"),
        ("VENDORLAYERS_BACKEND", "BACKEND"),
        ("VENDER_LAYERS_DEVICE", "DEVICE"),
        ("vendor_layers_timeout", "TIMEOUT"),
        ("VENDOR_LAYERS_DEVICES", "DEVICE"),
        ("VENDOR_LAYERS_NOPOOL", "NO_POOL"),
        ("VENDOR_LAYERS_EMULATE_CHIP", "EMULATED_CHIP"),
    ],
)
def test_a_misspelt_variable_is_refused_by_a_layer_and_by_a_launch(monkeypatch, typed, meant):
    monkeypatch.setenv(typed, "1")
    resolver.reset()
    for use in (lambda: vl.Linear(2, 2), lambda: launch([__file__], 1)):
        with pytest.raises(UsageError, match=f"{typed} is set.*mean VENDOR_LAYERS_{meant}"):
            use()


def test_a_name_far_from_ours_warns_and_is_in_the_report(monkeypatch):
    monkeypatch.setenv("VENDOR_LAYERS_TIMEOUT_IN_SECONDS", "1")
    resolver.reset()
    with pytest.warns(UserWarning, match="IN_SECONDS is set.*nearest is VENDOR_LAYERS_TIMEOUT"):
        assert "VENDOR_LAYERS_TIMEOUT_IN_SECONDS is set" in str(vl.explain())


def test_a_backends_own_an_empty_and_an_unrelated_variable_pass(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(plugins.register(tmp_path, tpu="absent:Backend"))
    monkeypatch.setenv("VENDOR_LAYERS_TPU_CHIP", "1")
    monkeypatch.setenv("VENDOR_LAYERS_STRCIT", " ")
    monkeypatch.setenv("VENDOR_LIBRARY_PATH", "1")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        settings.check_names()
    assert settings.unread_variables() == []


def test_every_variable_in_the_source_is_known(monkeypatch):
    package = Path(vl.__file__).parent
    for source in [*package.rglob("*.py"), *(package / "backends").rglob("*.py")]:
        for name in re.findall(r"VENDOR_LAYERS_[A-Z_]+", source.read_text()):
            monkeypatch.setenv(name, "1")
    assert settings.unread_variables() == []
