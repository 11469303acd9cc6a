"""Installs a copy of the source outside the checkout, in each way that pip can."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import ranks

ROOT = ranks.TESTS.parent
SCRIPT = """
import json, paddle, vendor_layers as vl
vl.mpu.initialize_model_parallel(2)
ones = paddle.nn.initializer.Constant(1.0)
out = vl.ops.swiglu(vl.RowParallelLinear(6, 2, ones)(paddle.ones([5, 6])))
print(json.dumps([vl.__file__, out[0].item(), vl.explain().to_dict()]))
"""


def call(*command, **options):
    words = list(map(str, command))
    done = subprocess.run(words, capture_output=True, text=True, timeout=400, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    copy = tmp_path_factory.mktemp("source")
    built = shutil.ignore_patterns("*.so", "__pycache__")
    for name in ("backends", "examples", "vendor_layers"):
        shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=built)
    for name in ("LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.cfg", "setup.py"):
        shutil.copy(ROOT / name, copy)
    call("git", "init", "--quiet", copy)
    call("git", "add", ".", cwd=copy)
    call("git", "-c", "user.name=test", "-c", "user.email=test@invalid", "commit", "-m.", cwd=copy)
    call(sys.executable, "-m", "build", "--no-isolation", copy)  # an sdist, and from it a wheel
    return copy


@pytest.mark.parametrize("kind", ["wheel", "git URL", "sdist, without a compiler"])
@pytest.mark.exhaustive(where="git URL|sdist")
def test_it_installs_and_runs_on_two_ranks(source, tmp_path, kind):
    pattern = "*.whl" if kind == "wheel" else "*.tar.gz"
    origin = f"git+{source.as_uri()}" if kind == "git URL" else next(source.glob(f"dist/{pattern}"))
    site, compiles = tmp_path / "site", "without" not in kind
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    environment = os.environ | ({} if compiles else {"CC": "false"})
    call(*pip, "--no-cache-dir", "--target", site, origin, env=environment)
    names = {path.name for path in site.iterdir() if path.suffix != ".dist-info"}
    assert names == {"bin", "vendor_layers"}
    for suffix in ("py", "json", "cc", "typed"):
        for path in (ROOT / "vendor_layers").rglob(f"*.{suffix}"):
            assert (site / path.relative_to(ROOT)).exists()

    (tmp_path / "job.py").write_text(SCRIPT)
    run = [site / "bin" / "vendor-layers", "run", "--ranks", "2", "job.py"]
    output = call(*run, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    home, value, report = json.loads(next(line for line in output.splitlines() if line[1] == '"'))
    assert Path(home).is_relative_to(site)
    assert value == pytest.approx(36 / (1 + 2.718281828**-6))
    swiglu = report["operations"]["swiglu"]
    assert swiglu["calls"] == 1 if compiles else "slower operators" in swiglu["reason"]
    if kind == "wheel":
        shown = demo_of_the_sdist(source, site, tmp_path)
        assert "backend  cpu" in shown and "The curves agree" in shown


def demo_of_the_sdist(source, site, folder):
    with tarfile.open(next(source.glob("dist/*.tar.gz"))) as archive:
        archive.extractall(folder, filter="data")
    demo = next(folder.glob("*/examples/demo.py"))
    return call(sys.executable, demo, cwd=folder, env=os.environ | {"PYTHONPATH": str(site)})
