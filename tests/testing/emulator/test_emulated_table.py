"""The kernel tables: how they are read, and the report of what Ascend's lacks."""

import json
import sys

import paddle
import pytest
from support import variables

import vendor_layers as vl
from vendor_layers.errors import FallbackError, FallbackWarning
from vendor_layers.paddle_internals.operators import kernel_dtypes
from vendor_layers.testing.emulator import rebuild_table, tables

on_npu = pytest.mark.ranks(2, emulate="npu", devices=[2, 3])

SOURCE = r"""
// PD_REGISTER_PLUGIN_KERNEL(dropped, npu, ALL_LAYOUT, Kernel, float) {}
PD_REGISTER_PLUGIN_KERNEL(scale, npu, ALL_LAYOUT, custom_kernel::Scale,
#if (CANN_VERSION_CODE >= 700000)
                          phi::dtype::bfloat16,
#endif
                          int64_t, /* int, */ phi::dtype::complex<float>) {
  kernel->InputAt(1).SetBackend(phi::Backend::ALL_BACKEND);
}
#define BOTH(name, func)                                                  \
  PD_REGISTER_PLUGIN_KERNEL(name, npu, ALL_LAYOUT, func##Kernel, bool) {} \
  PD_REGISTER_PLUGIN_KERNEL(name##_raw, npu, ALL_LAYOUT, func, double) {}
BOTH(equal, Equal)
void GradCommon(const Context& context) {
  if (LaunchAOTKernel()) {
    THROW_AOT_UNIMPLEMENTED();
  }
}
void ScaleGrad(const Context& context) {
  custom_kernel::GradCommon<T, Context>(context);
}
PD_REGISTER_PLUGIN_KERNEL(scale_grad, npu, ALL_LAYOUT, custom_kernel::ScaleGrad, float) {}
"""
RUNTIME = """
Type PDDataTypeToType(C_DataType type) {
  if (type == C_DataType::FLOAT32) return kFloat;  // C_DataType::BOOL
}
void Init() { params->interface->xccl_get_comm_name = Name; Use(C_DataType::INT8); }
"""
XPU_LIST = """
      {"reduce_sum", XPUKernelSet({phi::DataType::FLOAT32,
#ifdef PADDLE_WITH_XPU_FFT
                     phi::DataType::COMPLEX64,
#endif
                     phi::DataType::INT64})},
"""


@pytest.fixture
def rebuild(tmp_path, monkeypatch):
    def run(name, files):
        for path, text in files.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(text)
        options = ["--table", name, "--commit", "abc", "--output", f"{tmp_path}/table.json"]
        monkeypatch.setattr(sys, "argv", ["rebuild_table", str(tmp_path), *options])
        rebuild_table.main()
        table = json.loads((tmp_path / "table.json").read_text())
        assert table.keys() == tables.shipped(name).keys() and table["source"]["commit"] == "abc"
        return table

    return run


def test_the_script_rebuilds_a_plugins_table_from_a_checkout(rebuild, capsys):
    with pytest.raises(SystemExit):
        rebuild("gcu", {})
    assert "registers no kernel" in capsys.readouterr().err
    files = {"kernels/inner/kernels.cc": SOURCE, "runtime/runtime.cc": RUNTIME}
    table = rebuild("gcu", {f"backends/gcu/{path}": text for path, text in files.items()})
    assert table["kernels"] == {
        "equal": ["bool"],
        "equal_raw": ["float64"],
        "scale": ["bfloat16", "complex64", "int64"],
        "scale_grad": ["float32"],
    }
    assert (table["host_inputs"], list(table["throwing"])) == ({"scale": [1]}, ["scale_grad"])
    assert table["collectives"] == {"dtypes": ["float32"], "rules": ["names"]}


def test_the_script_rebuilds_an_xpus_table_from_a_checkout(rebuild):
    files = {
        "paddle/phi/backends/xpu/xpu3_op_list.cc": XPU_LIST,
        "paddle/phi/core/utils/data_type.h": "ToBKCLDataType(DataType t) {\n DataType::BOOL\n}",
    }
    table = rebuild("p800", files)
    assert table["kernels"] == {"reduce_sum": ["float32", "int64"]}
    assert table["collectives"]["dtypes"] == ["bool"]


@on_npu
def test_paddles_own_registry_holds_the_vendors_dtypes_and_no_others():
    table = tables.shipped("npu")["kernels"]
    for name in ("uniform", "argsort", "set_value_with_tensor", "transpose", "adamw", "subtract"):
        assert kernel_dtypes(name, "npu") == set(table[name]), name
    paddle.set_flags({"FLAGS_enable_api_kernel_fallback": False})
    try:
        with pytest.raises(RuntimeError, match="`erf` is not registered"):
            paddle.erf(paddle.ones([2]))
    finally:
        paddle.set_flags({"FLAGS_enable_api_kernel_fallback": True})


class Gate(paddle.nn.Layer):
    def forward(self, x):
        return paddle.sin(x)


@on_npu
def test_each_fallback_has_its_operator_dtype_count_line_and_layer():
    model, x = paddle.nn.Sequential(paddle.nn.Tanh(), Gate()), paddle.ones([2], "bfloat16")
    x.stop_gradient = False
    with variables(), pytest.warns(FallbackWarning, match="tanh in bfloat16 falls back"):
        for _ in range(3):
            out, line = model(x), sys._getframe().f_lineno
        out.backward()
        found = {entry["subject"]: entry for entry in vl.explain().to_dict()["fallbacks"]}
        assert f"3x  from {__file__}:{line}" in str(vl.explain())
    assert list(found) == [f"{name} in bfloat16" for name in ("tanh", "sin_grad", "tanh_grad")]
    tanh = found["tanh in bfloat16"]
    assert (tanh["count"], tanh["lines"]) == (3, {f"{__file__}:{line}": 3})
    assert tanh["layers"] == {f"0 (Tanh {model[0].full_name()})": 3}
    assert "the card would raise" in tanh["reason"]
    assert out.astype("float32").tolist() == pytest.approx([0.69] * 2, abs=0.01)


@on_npu
def test_strict_mode_raises_our_error_from_within_paddle():
    x = paddle.ones([2])
    with variables(VENDOR_LAYERS_STRICT="1"):
        with pytest.raises(FallbackError, match=r"erf in float32 falls back.*to the CPU and back"):
            paddle.erf(x)
        assert paddle.tanh(x).place.is_custom_place()
