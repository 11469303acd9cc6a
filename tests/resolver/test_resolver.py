import json
import subprocess
import sys
import warnings
from unittest import mock

import paddle
import plugins
import pytest
from support import close, draw, reference, tensor

import vendor_layers as vl
from vendor_layers import ops, resolver
from vendor_layers.backend import Refusal
from vendor_layers.backends.cpu import libraries
from vendor_layers.cli import main
from vendor_layers.core import settings
from vendor_layers.errors import BackendError, FallbackError, FallbackWarning, UsageError
from vendor_layers.resolver.fallbacks import Fallbacks


@pytest.fixture(autouse=True)
def fresh_choice():
    resolver.reset()
    yield
    resolver.reset()


@pytest.fixture
def install(tmp_path, monkeypatch):
    (tmp_path / "stale_plugin.py").write_text("import a_library_that_is_gone\n")
    return lambda **targets: monkeypatch.syspath_prepend(plugins.register(tmp_path, **targets))


def verdicts():
    return {entry["name"]: entry for entry in vl.explain().to_dict()["backends"]}


def test_importing_the_package_and_the_command_leaves_paddle_out():
    code = (
        "import sys, vendor_layers, vendor_layers.cli, vendor_layers.testing\n"
        "vendor_layers.cli._parser(); vendor_layers.Backend; vendor_layers.VendorLayersError\n"
        "assert not {'paddle', 'paddlenlp'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


def test_every_public_name_resolves():
    for package in (vl, vl.mpu, vl.ops, vl.patching, vl.checkpoint, vl.testing):
        assert all(getattr(package, name) is not None for name in package.__all__)


def test_explain_gives_the_choice_and_every_verdict(capsys):
    assert main(["explain", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["device"], report["backend"], report["emulated"]) == ("cpu", "cpu", False)
    statuses = {entry["name"]: entry["status"] for entry in report["backends"]}
    assert statuses | {"cpu": "chosen", "native": "usable", "npu": "unusable"} == statuses
    assert report["operations"]["matmul"]["implementation"] == "oneDNN"
    assert report["operations"]["attention"]["implementation"].startswith("C kernel")
    assert "ColumnSequenceParallelLinear" in str(vl.explain())


def test_explain_on_an_emulated_device(capfd, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert main(["explain", "--emulate", "npu", "--json"]) == 0
    out, err = capfd.readouterr()
    report = json.loads(out)
    assert (report["device"], report["backend"], report["emulated"]) == ("npu", "npu", True)
    assert "OMP_NUM_THREADS" not in err
    assert main(["explain", "--emulate", "gpu"]) == 2


def test_a_row_of_a_table_that_is_no_operation_gets_a_note(install):
    install(table="fake_backends:StrayRow")
    report = vl.explain().to_dict()
    assert report["operations"]["gelu"]["implementation"] == "tanh"
    (note,) = [note for note in report["notes"] if "never used" in note]
    assert "'softmax' of StrayRow.operators" in note


def test_a_build_flag_without_a_device_is_not_a_device(monkeypatch):
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
    monkeypatch.setattr(paddle.base.core, "get_cuda_device_count", lambda: 0, raising=False)
    assert vl.get_env_device() == "cpu"
    monkeypatch.setenv("VENDOR_LAYERS_DEVICE", "gpu")
    with pytest.raises(BackendError, match=r"no such device\. Available: cpu"):
        vl.get_env_device()


def test_a_rocm_place_is_rocm(monkeypatch):
    monkeypatch.setattr(paddle, "get_device", lambda: "gpu:1")
    monkeypatch.setattr(paddle, "is_compiled_with_rocm", lambda: True)
    assert vl.get_env_device() == "rocm"


@pytest.mark.parametrize(
    ("value", "backend"), [(" Native ", "native"), ("", "cpu"), ("AUTO", "cpu")]
)
def test_variables_are_read_as_people_type_them(monkeypatch, value, backend):
    monkeypatch.setenv("VENDOR_LAYERS_BACKEND", value)
    monkeypatch.setenv("VENDOR_LAYERS_DEVICE", " CPU:0 ")
    monkeypatch.setenv("VENDOR_LAYERS_STRICT", " Yes")
    assert vl.explain().backend == backend
    assert settings.strict()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("BACKEND", "tpu", "no such backend exists. Available here: cpu, native"),
        ("BACKEND", "npu", "the device is cpu. Install paddle-custom-npu"),
        ("BACKEND", "xpu", "the device is cpu. Install paddlepaddle-xpu"),
        ("DEVICE", "npu:1", "no such device. Available: cpu"),
        ("DEVICE", "cpu:x", "is not a device"),
        ("STRICT", "maybe", "is not a switch"),
    ],
)
def test_a_choice_that_cannot_be_honoured_is_one_message(monkeypatch, capsys, name, value, message):
    monkeypatch.setenv(f"VENDOR_LAYERS_{name}", value)
    assert main(["explain"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("value", ["0", "-1", "inf", "nan", "soon"])
def test_a_timeout_must_be_a_duration(monkeypatch, value):
    monkeypatch.setenv("VENDOR_LAYERS_TIMEOUT", value)
    with pytest.raises(UsageError, match="not a duration"):
        settings.timeout()


@pytest.mark.parametrize(("empty", "real"), [("a", "b"), ("b", "a")])
def test_a_package_without_devices_loses_in_either_order(install, empty, real):
    install(**{empty: "fake_backends:NoDevices", real: "fake_backends:TwoDevices"})
    with pytest.warns(FallbackWarning, match="0 devices"):
        assert vl.explain().backend == real
    assert verdicts()[empty]["reason"] == "its driver reports 0 devices"


def test_a_broken_plug_in_warns_once_and_the_rest_go_on(install):
    install(stale="stale_plugin:Backend")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            vl.Linear(2, 2)(paddle.ones([2]))
    (warning,) = [str(w.message) for w in caught if w.category is FallbackWarning]
    assert "stale_plugin" in warning
    assert "a_library_that_is_gone" in warning
    assert (verdicts()["stale"]["status"], verdicts()["cpu"]["status"]) == ("broken", "chosen")


@pytest.mark.parametrize(("name", "value"), [("BACKEND", "stale"), ("STRICT", "1")])
def test_a_broken_plug_in_is_an_error_when_forced_or_strict(install, monkeypatch, name, value):
    install(stale="stale_plugin:Backend")
    monkeypatch.setenv(f"VENDOR_LAYERS_{name}", value)
    with pytest.raises(BackendError, match="a_library_that_is_gone") as raised:
        vl.explain()
    assert isinstance(raised.value.__cause__, ModuleNotFoundError)


def test_a_plug_in_cannot_take_a_built_in_name(install):
    install(cpu="fake_backends:TwoDevices")
    with pytest.warns(FallbackWarning, match="name that is in use"):
        assert type(resolver.resolve().backend).__name__ == "CpuBackend"


def test_a_declined_call_is_recorded_or_raises_when_strict(monkeypatch):
    x = paddle.ones([2, 2], "float64")
    with pytest.warns(FallbackWarning, match="not float64") as caught:
        ops.swiglu(x)
    assert caught[0].filename == __file__
    (fallback,) = vl.explain().to_dict()["fallbacks"]
    assert (fallback["subject"], fallback["remedy"]) == ("swiglu", "Use float32 tensors for speed.")
    resolver.reset()
    monkeypatch.setenv("VENDOR_LAYERS_STRICT", "on")
    for _ in range(2):
        with pytest.raises(FallbackError, match="not float64"):
            ops.swiglu(x)


def test_without_onednn_and_the_kernels_results_stay_right(monkeypatch, tmp_path):
    monkeypatch.setattr(libraries, "_PADDLE_LIBRARIES", tmp_path)
    with mock.patch("importlib.util.find_spec", return_value=None):
        operations = vl.explain().to_dict()["operations"]
    assert "no oneDNN" in operations["matmul"]["reason"]
    assert "Install a C compiler" in operations["rms_norm"]["remedy"]
    x, layer = draw(6, 8), vl.Linear(8, 8)
    with pytest.warns(FallbackWarning):
        out = ops.rms_norm(layer(tensor(x)), paddle.ones([8]))
    close(out, reference.rms_norm(x @ layer.weight.numpy(), x[0] ** 0, 1e-6)[0])


def test_bfloat16_matmuls_round_their_operands_or_say_why_not():
    x, layer = draw(64, 64), vl.Linear(64, 64)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        with vl.matmul_precision("bfloat16"):
            out = layer(tensor(x)).numpy()
    exact = x @ layer.weight.numpy()
    close(out, exact, 1e-2)
    fell_back = [entry["subject"] for entry in vl.explain().to_dict()["fallbacks"]]
    assert fell_back == ([] if abs(out - exact).max() > 1e-4 else ["matmul_precision"])


@pytest.mark.parametrize("names", ["erf", " Attention , ERF  in bfloat16,"])
def test_strict_mode_lets_named_fallbacks_through(names, monkeypatch):
    monkeypatch.setenv("VENDOR_LAYERS_STRICT", "1")
    monkeypatch.setenv("VENDOR_LAYERS_ALLOW_FALLBACKS", names)
    fallbacks, refusal = Fallbacks(), Refusal("there is no kernel")
    with pytest.warns(FallbackWarning, match="erf in bfloat16"):
        fallbacks.record("erf in bfloat16", refusal)
    with pytest.raises(FallbackError, match='add "erf_grad in bfloat16" to VENDOR_LAYERS_ALLOW'):
        fallbacks.record("erf_grad in bfloat16", refusal)
