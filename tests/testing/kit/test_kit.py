import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import paddle
import plugins
import pytest
import ranks

from vendor_layers import ops
from vendor_layers.backend import OPERATIONS
from vendor_layers.cli import main
from vendor_layers.testing.kit import matrix
from vendor_layers.testing.kit.cases import all_cases
from vendor_layers.testing.kit.junit import write_junit
from vendor_layers.testing.kit.session import Session, Setup
from vendor_layers.testing.kit.verdicts import FAILED, PASSED, SKIPPED, CaseVerdict

MC2 = {"FLAGS_NPU_MC2": "1", "VENDOR_LAYERS_NPU_CHIP": "a2"}
FUSED = {"all_gather_matmul", "matmul_reduce_scatter", "matmul_all_reduce"}
SPLIT_LINEARS = "ParallelLinear|parallel_matmul"
EXHAUSTIVE = pytest.mark.exhaustive
PLAIN = "-(plain|uneven)-"  # every subject has the first


def conform(arguments, **variables):
    command = [sys.executable, "-m", "vendor_layers", "conform", "--json", *shlex.split(arguments)]
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=900
    )
    assert done.stdout, done.stderr
    assert "conform: starting" in done.stderr and " cases, " in done.stderr
    return done.returncode, json.loads(done.stdout)


def passing(arguments, **variables):
    status, report = conform(arguments, **variables)
    assert status == 0, matrix.render(report)
    assert report["emulated"] == ("--emulate" in arguments)
    assert ("EMULATED" in matrix.render(report)) == report["emulated"]
    return report


def path_with(*folders):
    return os.pathsep.join(map(str, filter(None, [*folders, os.environ.get("PYTHONPATH")])))


def ran(report, dtype="float32"):
    return {name for case in report["cases"] if case["dtype"] == dtype for name in case["ran"]}


def sample_and_whole(sample, whole=""):
    """A test's `only`: the cases for every run, and those that `--exhaustive` adds."""
    cases = pytest.param(sample, id="sample"), pytest.param(whole, id="whole", marks=EXHAUSTIVE)
    return pytest.mark.parametrize("only", cases)


@sample_and_whole(f"'--only={PLAIN}float32|^matmul-sizes.*float32'")
def test_cpu(only, tmp_path):
    report = passing(f"{only} --junit-xml {tmp_path}/kit.xml")
    assert report["backend"] == "cpu"
    assert ran(report) >= {"matmul", "attention", "cross_entropy_terms", "moe_token_unpermute"}
    covered = report["coverage"]["covered"]
    assert covered.keys() == ran(report)
    assert covered["matmul"]["largest"] == dict.fromkeys(["rows", "inner", "columns"], 70_001)
    suite = ElementTree.parse(tmp_path / "kit.xml").find("testsuite")
    assert (int(suite.get("tests")), suite.get("failures")) == (len(report["cases"]), "0")


def test_junit_holds_any_text_of_a_backend(tmp_path):
    session = Session(Setup(2, 2, 60))
    session.report = {"emulated": False}
    reason = '<a b="&"> ]]> \x1b[31m\x00\udc80 错误'
    verdicts = CaseVerdict(FAILED, [reason]), CaseVerdict(SKIPPED, [reason]), CaseVerdict(PASSED)
    session.verdicts = dict(zip(all_cases(), verdicts, strict=False))
    write_junit(session, file := tmp_path / "new" / "kit.xml")
    suite = ElementTree.parse(file).find("testsuite")
    assert [suite.get(count) for count in ("tests", "failures", "skipped")] == ["3", "1", "1"]
    legible = r'<a b="&"> ]]> \x1b[31m\x00\udc80 错误'
    assert suite.find("*/skipped").get("message") == legible
    assert suite.find("*/failure").text.startswith(f"{legible}\nRepeat with: ")


def test_every_method_of_the_contract_is_a_subject():
    assert set(OPERATIONS) <= {case.subject for case in all_cases()}
    assert all(operation.family for operation in ops.declarations().values())


@sample_and_whole("--only=-plain-float32", "--only=-float32$")
def test_native(only):
    assert ran(passing(f"--backend native --quick {only}")) == {"swiglu"}


@pytest.mark.parametrize(
    "arguments",
    [
        f"--devices 2,3 '--only={PLAIN}'",
        pytest.param("--devices 2,3", marks=EXHAUSTIVE),
        "--ranks 4 --only '(Linear|all_|scatter).*-(plain|uneven).*float16'",
        pytest.param(f"--ranks 4 --tensor 2 --only '({SPLIT_LINEARS})-plain'", marks=EXHAUSTIVE),
    ],
)
def test_emulated_npu_with_mc2(arguments):
    report = passing(f"--emulate npu --quick {arguments}", **MC2)
    assert ran(report, "float16") & ran(report, "bfloat16") >= FUSED
    assert not FUSED & ran(report)
    if "--ranks" not in arguments:
        assert ran(report, "float16") >= {"rms_norm", "rotary_mul", "attention"}


@sample_and_whole(PLAIN, ".*-")
def test_emulated_npu_without_mc2(only):
    report = passing(f"--emulate npu --quick --only '({SPLIT_LINEARS}){only}float16'")
    assert not FUSED & ran(report, "float16")


def test_mc2_declines_at_three_ranks():
    report = passing("--emulate npu --ranks 3 --only ParallelLinear-plain", **MC2)
    gaps = report["coverage"]["not_covered"]
    assert sum("refused every call" in gap for gap in gaps) == len(FUSED)
    for case in report["cases"]:
        if case["dtype"] != "float64":
            assert case["status"] == "fell back"
            assert all("MC2 does not run on 3 ranks" in reason for reason in case["reasons"])


@pytest.mark.parametrize(
    ("device", "own"),
    [
        ("xpu", {"ColumnParallelLinear", "parallel_matmul", "parallel_cross_entropy", "rms_norm"}),
        ("mlu", {"rms_norm", "rotary_mul"}),
        ("sdaa", {"rms_norm", "rotary_mul", "swiglu"}),
        ("gcu", {"rms_norm", "add_rms_norm", "rotary_mul", "attention"}),
    ],
)
@pytest.mark.exhaustive(where="whole")
@pytest.mark.parametrize("only", ["-plain-", "-"], ids=["sample", "whole"])
def test_an_emulated_vendor(only, device, own):
    report = passing(f"--emulate {device} --quick --only={only}float(32|16)$")
    assert report["backend"] == device
    assert report["coverage"]["covered"].keys() >= own


@pytest.mark.exhaustive
def test_views_are_copies_without_stride_kernels():
    report = passing("--only ^(swiglu|matmul|send)-plain-float32", FLAGS_use_stride_kernel="0")
    assert any(gap.startswith("views") for gap in report["coverage"]["not_covered"])


@sample_and_whole("matmul.*-plain-float32|Linear-plain-float32", "matmul.*float32|Linear-plain")
def test_the_example_backend_installs_and_conforms(only, tmp_path):
    source = shutil.copytree(ranks.EXAMPLES / "numpy_backend", tmp_path / "source")
    install = ["install", "--quiet", "--no-deps", "--target", tmp_path / "site", source]
    install.append("--no-build-isolation")
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, timeout=300)
    report = passing(
        f"--backend numpy --only {only}",
        PYTHONPATH=path_with(tmp_path / "site"),
    )
    assert ran(report) == {"matmul", "matmul_all_reduce"}


def test_the_report_of_a_broken_backend(tmp_path):
    """The ranks hang in one case, and new ones go on."""
    plugins.register(tmp_path, broken="broken_backends:Unsound")
    path = path_with(tmp_path, Path(__file__).parent)
    only = "^(matmul_all_reduce-plain|gelu-plain|matmul-sizes_of_inner)-float32"
    status, report = conform(
        f"--backend broken --only {only} --timeout 10 --seed 3", PYTHONPATH=path
    )
    wrong, hung, refused = report["cases"]
    assert (status, refused["status"]) == (1, "fell back")
    assert "hung for 10 s" in hung["reasons"][0]
    assert wrong["repeat"].endswith(
        "vendor-layers conform --ranks 2 --backend broken --seed 3 "
        "--only matmul-sizes_of_inner-float32"
    )
    text = matrix.render(report)
    assert "Smallest call: matmul(a=float32[1, 1025], b=float32[1025, 1]" in text
    gaps = text.partition("Not covered:")[2]
    assert "gelu: the backend refused every call" in gaps
    assert "swiglu: it is unavailable: the library is too old. Upgrade it." in gaps
    assert "Notes:\n  It is unsound." in text
    assert [(cause["kind"], cause["name"]) for cause in report["causes"]] == [
        ("not loaded", "swiglu"),  # and not layer_norm, which the chip lacks by design
        ("wrong result", "matmul"),
        ("hung", "matmul_all_reduce"),
    ]


@pytest.mark.parametrize(
    ("target", "name", "reason"),
    [
        ("broken_backends:WithoutLibrary", "gelu", "libchip.so: cannot open"),
        ("no_such_module:Chip", "The backend chip", "No module named"),
    ],
)
def test_a_library_that_does_not_load_fails_the_kit(tmp_path, target, name, reason):
    path = path_with(plugins.register(tmp_path, chip=target), Path(__file__).parent)
    arguments = f"--ranks 1 --only ^gelu-plain-float32 --junit-xml {tmp_path}/kit.xml"
    status, report = conform(arguments, PYTHONPATH=path)
    (cause,) = report["causes"]
    assert (status, report["counts"]["failed"], cause["name"]) == (1, 0, name)
    assert reason in cause["message"]
    assert reason in ElementTree.parse(tmp_path / "kit.xml").find("*/*/failure").text


@pytest.fixture
def young(tmp_path):
    """The variables that load a real plug-in of three kernels."""
    folder, paddles = tmp_path, Path(paddle.__file__).parent
    command = ["c++", "-std=c++17", "-w", "-shared", "-fPIC", f"-I{paddles}/include"]
    command += ["-DPADDLE_WITH_CUSTOM_DEVICE", "-DPADDLE_WITH_CUSTOM_KERNEL"]
    command += [Path(__file__).with_name("young_plugin.cc"), "-o", folder / "libyoung.so"]
    subprocess.run([*command, "-Wl,--no-as-needed", paddles / "base/libpaddle.so"], check=True)
    return {"CUSTOM_DEVICE_ROOT": str(folder), "FLAGS_use_stride_kernel": "0"}


def test_a_young_plugin_gets_its_list_of_work(young):
    only = "^(Linear-(plain|four_axes|no_bias)|(ParallelCrossEntropy|swiglu|rms_norm)-plain)-"
    status, report = conform(f"--ranks 1 --quick --only {only}", **young)
    assert (status, report["device"]) == (1, "young")
    assert [(c["kind"], c["name"], len(c["cases"])) for c in report["causes"]] == [
        ("kernel raised", "matmul", 2),
        ("crashed", "log", 1),
        ("wrong result", "rsqrt in float32", 1),
    ]
    assert report["counts"] == {
        "passed": 0,
        "fell back": 2,
        "failed": 4,
        "unsupported": 12,
        "skipped": 6,
    }
    assert {"name": "sigmoid_grad", "dtype": "float32", "cases": 1} in report["on_host"]
    text = matrix.render(report)
    assert text.split("\n\n")[2].startswith("1. The kernel matmul raised in float32.")
    assert "only two axes so far" in text and "SIGABRT. young: this kernel is not written" in text
    assert text.count("bfloat16") == 1


def test_a_plugin_that_is_not_found_does_not_pass_on_the_cpu(tmp_path):
    status, report = conform("--ranks 1 --only ^gelu-plain-f", CUSTOM_DEVICE_ROOT=str(tmp_path))
    assert (status, report["device"], report["counts"]["failed"]) == (1, "cpu", 0)
    assert "no library, but Paddle found no device" in report["causes"][0]["message"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("--only nothing", "No case matches"), ("--ranks 3 --tensor 2", "does not divide")],
)
def test_a_run_of_nothing_is_an_error(capsys, arguments, message):
    assert main(["conform", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
