"""What environment() returns and refuses, in the calling process."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import plugins
import pytest

from vendor_layers.errors import BackendError, UsageError
from vendor_layers.testing.emulator import build, environment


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


def test_the_stand_ins_come_before_the_python_path(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "/mine")
    variables = environment(" XPU ", 2)
    stand_ins, mine = variables["PYTHONPATH"].split(":")
    assert (Path(stand_ins) / "paddle_xpu").is_dir() and mine == "/mine"
    assert variables["VENDOR_LAYERS_EMULATED"] == "xpu"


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


@pytest.mark.parametrize(
    ("meant", "names"),
    [
        ("npu", "ascend Ascend-910B acsend huawei_npu nup npu0 npus 910b ascendnpu my_npu"),
        ("xpu", "kunlun KunlunXin klunlun p800"),
        ("mlu", "cambricon cambrcion mlu370"),
        ("sdaa", "tecorigin sdda"),
        ("gcu", "enflame inflame"),
        (None, "nvidia cuda0 metax_gpu intel_hpu tpu"),
    ],
)
def test_a_name_like_a_vendors_is_refused(meant, names):
    for name in names.split():
        with pytest.raises(UsageError, match=f"Did you mean {meant}" if meant else "not emulated"):
            environment(name, 1)


def test_a_generic_device_says_so_and_a_backend_may_claim_a_name(capsys, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(plugins.register(tmp_path, metax_gpu="absent:Backend"))
    for name in ("chip", "acme", "emu", "my_device", "fake", "metax_gpu"):
        assert environment(name, 1)["VENDOR_LAYERS_EMULATED"] == name
        assert f"{name} is a generic device" in capsys.readouterr().err


DAMAGE = {
    "truncated": lambda library: os.truncate(library, 100),
    "empty": lambda library: os.truncate(library, 0),
    "zeroed": lambda library: library.write_bytes(bytes(9) + library.read_bytes()[9:]),
    "missing": Path.unlink,
    "a folder": lambda library: (library.unlink(), library.mkdir()),
    "in a file": lambda library: (shutil.rmtree(library.parent), library.parent.touch()),
    "beside a stray": lambda library: library.with_name("half.so").touch(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_cache_is_repaired(monkeypatch, empty_cache, damage):
    def compile_plugin(compiler, paddle, scratch):
        (scratch / "built").write_bytes(b"code" * 100)
        (scratch / "built").chmod(0o777)
        return scratch / "built"

    monkeypatch.setattr(build, "_build", compile_plugin)
    library = Path(environment("npu", 1)["CUSTOM_DEVICE_ROOT"], build.LIBRARY)
    whole = library.read_bytes()
    DAMAGE[damage](library)
    environment("npu", 1)
    assert list(library.parent.iterdir()) == [library] and library.read_bytes() == whole
    assert whole.startswith(b"code" * 100) and not library.stat().st_mode & 0o022
