"""Ascend's kernel table: how it is read, and the report of what it lacks."""

import json
import subprocess
import sys

import paddle
import pytest
from support import variables

import vendor_layers as vl
from vendor_layers.errors import FallbackError, FallbackWarning
from vendor_layers.paddle_internals.operators import kernel_dtypes
from vendor_layers.testing.emulator import ascend_kernels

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
"""


def rebuild(checkout):
    script = ["-m", "vendor_layers.testing.emulator.rebuild_table"]
    arguments = [checkout, "--commit", "abc", "--output", checkout / "table.json"]
    return subprocess.run([sys.executable, *script, *arguments], capture_output=True, timeout=60)


def test_the_script_rebuilds_the_table_from_a_checkout(tmp_path):
    assert b"registers no kernel" in rebuild(tmp_path).stderr
    (folder := tmp_path / "backends/npu/kernels/inner").mkdir(parents=True)
    (folder / "kernels.cc").write_text(SOURCE)
    assert rebuild(tmp_path).returncode == 0
    table = json.loads((tmp_path / "table.json").read_text())
    assert table["kernels"] == {
        "equal": ["bool"],
        "equal_raw": ["float64"],
        "scale": ["bfloat16", "complex64", "int64"],
    }
    assert (table["host_inputs"], table["source"]["commit"]) == ({"scale": [1]}, "abc")
    assert table.keys() == ascend_kernels.shipped().keys()


@on_npu
def test_paddles_own_registry_holds_the_vendors_dtypes_and_no_others():
    table = ascend_kernels.shipped()["kernels"]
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
