"""The rules of docs/architecture.md that ruff and import-linter do not hold."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import vendor_layers as vl

PACKAGE = Path(vl.__file__).parent
SOURCES = sorted({*PACKAGE.rglob("*"), *(PACKAGE / "backends").rglob("*")})
OURS = [p for p in SOURCES if p.suffix in (".py", ".json") and "emulator" not in p.parts]


def test_paddles_internals_are_named_in_one_package():
    pattern = re.compile(r"paddle\.base|_C_ops|from paddle import .*\bbase\b")
    packages = {p.relative_to(PACKAGE).parts[0] for p in OURS if pattern.search(p.read_text())}
    assert packages == {"paddle_internals"}


def test_no_file_name_begins_with_one_underscore():
    assert len(OURS) > 100 and not [path for path in OURS if re.match("_[^_]", path.name)]


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=100)


def test_the_public_modules_work_after_a_plain_import():
    names = "vl.errors.UsageError, vl.backend.Refusal, vl.comm.Communicator, vl.tensors.Function"
    done = python(f"import vendor_layers as vl; {names}, vl.toolkit.flag")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "statement",
    [
        "from vendor_layers import Linear",
        "from vendor_layers import explain",
        "from vendor_layers.testing import assert_matches_dense",
    ],
)
def test_a_lazy_import_shows_why_it_failed(statement):
    done = python(f"import paddle; del paddle._C_ops.squared_l2_norm\n{statement}")
    assert "squared_l2_norm" in done.stderr.splitlines()[-1]
