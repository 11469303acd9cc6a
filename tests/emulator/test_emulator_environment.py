"""What environment() returns and refuses, in the calling process."""

import subprocess
import sys
from pathlib import Path

import pytest

from vendor_layers.errors import BackendError, UsageError
from vendor_layers.testing.emulator import environment


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("device", ["", "npu:0", "../npu", "9pu", "a" * 32, "cpu", "GPU", None])
def test_a_bad_device_is_refused(device):
    with pytest.raises(UsageError, match="such as mlu"):
        environment(device, 2)


@pytest.mark.parametrize("count", [0, -1, 65, 2.0, "2", True])
def test_a_bad_count_is_refused(count):
    with pytest.raises(UsageError, match="from 1 to 64"):
        environment("npu", count)


def test_xpu_needs_no_compiler_and_keeps_the_python_path(monkeypatch, empty_cache):
    monkeypatch.setenv("CXX", "absent-compiler")
    monkeypatch.setenv("PYTHONPATH", "/mine")
    variables = environment(" XPU ", 2)
    stand_ins, mine = variables["PYTHONPATH"].split(":")
    assert (Path(stand_ins) / "paddle_xpu").is_dir() and mine == "/mine"
    assert variables["VENDOR_LAYERS_EMULATED"] == variables["VENDOR_LAYERS_BACKEND"] == "xpu"


def test_a_missing_compiler_is_named(monkeypatch, empty_cache):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(empty_cache))
    with pytest.raises(BackendError, match=r"needs a C\+\+17 compiler.*apt install"):
        environment("npu", 2)


def test_a_failed_build_shows_why_and_caches_nothing(monkeypatch, empty_cache, capsys):
    monkeypatch.setenv("CXX", "sh -c 'echo out of luck | tr a-z A-Z >&2; exit 1'")
    with pytest.raises(BackendError, match=r"(?s)failed to build.*OUT OF LUCK"):
        environment("npu", 2)
    assert not [path for path in empty_cache.rglob("*") if path.is_file()]
    assert "compiling the device emulator" in capsys.readouterr().err


def test_one_build_serves_every_device_type(monkeypatch):
    built = environment("npu", 2)["CUSTOM_DEVICE_ROOT"]
    monkeypatch.setenv("CXX", "absent-compiler")
    variables = environment("mlu", 4)
    assert variables["CUSTOM_DEVICE_ROOT"] == built
    assert "PYTHONPATH" not in variables


def test_paddle_is_not_imported():
    script = (
        "import sys; from vendor_layers.testing.emulator import environment; "
        "environment('npu', 1); sys.exit('paddle' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], timeout=900).returncode == 0
