import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import plugins
import pytest
import ranks

from vendor_layers.cli import main
from vendor_layers.testing.kit import matrix

MC2 = {"FLAGS_NPU_MC2": "1", "VENDOR_LAYERS_NPU_CHIP": "a2"}
FUSED = {"all_gather_matmul", "matmul_reduce_scatter", "matmul_all_reduce"}
SPLIT_LINEARS = "ParallelLinear|parallel_matmul"


def conform(arguments, **variables):
    command = [sys.executable, "-m", "vendor_layers", "conform", "--json", *shlex.split(arguments)]
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=500
    )
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def passing(arguments, **variables):
    status, report = conform(arguments, **variables)
    assert status == 0, matrix.render(report)
    assert report["emulated"] == ("--emulate" in arguments)
    assert ("EMULATED" in matrix.render(report)) == report["emulated"]
    return report


def ran(report, dtype="float32"):
    return {name for case in report["cases"] if case["dtype"] == dtype for name in case["ran"]}


def test_cpu(tmp_path):
    report = passing(f"--junit-xml {tmp_path}/kit.xml")
    assert report["backend"] == "cpu"
    assert ran(report) >= {"matmul", "attention", "cross_entropy_terms", "moe_token_unpermute"}
    suite = ElementTree.parse(tmp_path / "kit.xml").find("testsuite")
    assert (int(suite.get("tests")), suite.get("failures")) == (len(report["cases"]), "0")


def test_native():
    assert ran(passing("--backend native")) == {"swiglu"}


@pytest.mark.parametrize(
    "arguments",
    [
        "--devices 2,3",
        "--ranks 4 --only 'Linear|all_|scatter'",
        f"--ranks 4 --tensor 2 --only '{SPLIT_LINEARS}'",
    ],
)
def test_emulated_npu_with_mc2(arguments):
    report = passing(f"--emulate npu {arguments}", **MC2)
    assert ran(report, "float16") & ran(report, "bfloat16") >= FUSED
    assert not FUSED & ran(report)
    if "--only" not in arguments:
        assert ran(report, "float16") >= {"rms_norm", "rotary_mul", "attention"}


@pytest.mark.parametrize("count", [2, 4])
def test_emulated_npu_without_mc2(count):
    report = passing(f"--emulate npu --ranks {count} --only '{SPLIT_LINEARS}'")
    assert not FUSED & ran(report, "float16")


def test_mc2_declines_at_three_ranks():
    report = passing("--emulate npu --ranks 3 --only ParallelLinear-plain", **MC2)
    for case in report["cases"]:
        if case["dtype"] != "float64":
            assert case["status"] == "fell back"
            assert all("MC2 does not run on 3 ranks" in reason for reason in case["reasons"])


def test_emulated_xpu():
    assert ran(passing("--emulate xpu")) >= {"ColumnParallelLinear", "parallel_matmul", "rms_norm"}


def test_emulated_mlu():
    report = passing("--emulate mlu")
    assert (report["device"], report["backend"]) == ("mlu", "native")


def test_the_example_backend_installs_and_conforms(tmp_path):
    source = shutil.copytree(ranks.EXAMPLES / "numpy_backend", tmp_path / "source")
    install = ["install", "--quiet", "--no-deps", "--target", tmp_path / "site", source]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, timeout=300)
    report = passing("--backend numpy", PYTHONPATH=str(tmp_path / "site"))
    assert ran(report) == {"matmul", "matmul_all_reduce"}


@pytest.mark.parametrize(
    ("fault", "layer", "finding"),
    [
        ("BiasOnEveryRank", "RowParallel", "the output is off"),
        ("MissingReduction", "RowParallel", "the output is off"),
        ("ShardsOutOfOrder", "ColumnSequenceParallel", "the output is off"),
        ("TransposedWeight", "RowParallel", "the output is off"),
        ("LostPrecision", "RowParallel", "the output is off"),
        ("UnusedFusedPath", "RowParallel", "neither ran nor gave a reason"),
        ("Hang", "RowParallel", "hung for 2 s"),
        ("RanksDisagree", "RowParallel", "the output differs from that of rank 0"),
        ("WrongOnlyInBackward", "ColumnParallel", "the input gradient is off"),
    ],
)
def test_a_broken_backend_is_caught(tmp_path, fault, layer, finding):
    plugins.register(tmp_path, broken=f"broken_backends:{fault}")
    path = os.pathsep.join([str(tmp_path), str(Path(__file__).parent)])
    only, timeout = f"{layer}Linear-plain-float32", 2 if fault == "Hang" else 60
    status, report = conform(f"--backend broken --only {only} --timeout {timeout}", PYTHONPATH=path)
    (case,) = report["cases"]
    assert (status, case["status"]) == (1, "failed")
    assert finding in " ".join(case["reasons"])
    assert case["repeat"].endswith(
        f"vendor-layers conform --ranks 2 --backend broken --only {only}"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("--only nothing", "No case matches"), ("--ranks 3 --tensor 2", "does not divide")],
)
def test_a_run_of_nothing_is_an_error(capsys, arguments, message):
    assert main(["conform", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
