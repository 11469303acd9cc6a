"""The rules of docs/architecture.md that ruff and import-linter do not hold."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import public_api
import pytest

import vendor_layers as vl

PACKAGE = Path(vl.__file__).parent
ROOT = Path(__file__).parents[2]
SOURCES = sorted({*PACKAGE.rglob("*"), *(PACKAGE / "backends").rglob("*")})
OURS = [p for p in SOURCES if p.suffix in (".py", ".json") and "emulator" not in p.parts]


def test_paddles_internals_are_named_in_one_package():
    pattern = re.compile(r"paddle\.base|_C_ops|from paddle import .*\bbase\b")
    packages = {p.relative_to(PACKAGE).parts[0] for p in OURS if pattern.search(p.read_text())}
    assert packages == {"paddle_internals"}


def test_no_file_name_begins_with_one_underscore():
    assert len(OURS) > 100 and not [path for path in OURS if re.match("_[^_]", path.name)]


def nodes(path, kind):
    tree = ast.parse(path.read_text("utf-8") if path.suffix == ".py" else "")
    return [node for node in ast.walk(tree) if isinstance(node, kind)]


def imports(path):
    """Dotted names: `from a import b` gives "a.b"."""
    for node in nodes(path, ast.Import | ast.ImportFrom):
        home = f"{'.' * node.level}{node.module}." if isinstance(node, ast.ImportFrom) else ""
        yield from (home + alias.name for alias in node.names)


def test_our_backends_import_only_public_names_and_paddle_internals():
    public = {f"vendor_layers{suffix}" for suffix in public_api.MODULES}
    public |= {name for name, _ in public_api.names()}
    free = re.compile(r"vendor_layers\.(backends|paddle_internals)\b")
    used = {name for path in (PACKAGE / "backends").rglob("*.py") for name in imports(path)}
    ours = {name for name in used if name.startswith("vendor_layers") and not free.match(name)}
    assert ours and ours <= public


def test_backends_are_imported_under_one_name():
    folders = [ROOT / name for name in ("benchmarks", "examples", "tests")]
    paths = [*SOURCES, *(path for folder in folders for path in folder.rglob("*.py"))]
    assert not [p for p in paths if any(re.match(r"backends\b", name) for name in imports(p))]


def test_only_function_derives_from_pylayer():
    bases = [(p, ast.unparse(b)) for p in OURS for c in nodes(p, ast.ClassDef) for b in c.bases]
    assert [p for p, base in bases if "PyLayer" in base] == [PACKAGE / "tensors" / "function.py"]


def linters_rows():
    rows = (ROOT / "pyproject.toml").read_text().partition("\nlayers = [")[2].partition("]")[0]
    return [re.findall(r"\w+", row) for row in rows.strip().splitlines()]


def test_the_table_of_packages_has_the_linters_order():
    page = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    table = page.partition("| In `vendor_layers/` | Job |")[2].partition("\n\n")[0]
    named = re.findall(r"`(\w+)`", "".join(re.findall(r"^\|[^|]*", table, re.MULTILINE)))
    levels = {name: level for level, row in enumerate(linters_rows()) for name in row}
    assert named == sorted(named, key=levels.get)
    assert {name for name in levels if (PACKAGE / name).is_dir()} <= set(named)


def test_the_small_modules_need_no_paddle():
    modules = ", ".join(f"vendor_layers.{name}" for row in linters_rows()[-2:] for name in row)
    done = python(f"import sys, {modules}; assert 'paddle' not in sys.modules")
    assert done.returncode == 0, done.stderr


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
