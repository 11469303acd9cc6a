"""Which of Paddle's fused kernels the native backend trusts. The registry here is a mock."""

from unittest import mock

import paddle
import pytest
from support import variables

from vendor_layers import checkpoint
from vendor_layers.backend import Device, Refusal
from vendor_layers.backends.native import NativeBackend
from vendor_layers.errors import UnsupportedError
from vendor_layers.paddle_internals import amp, operators

EVERY_DTYPE = {"float16", "bfloat16", "float32", "float64"}


def probed(device):
    backend = NativeBackend()
    with mock.patch.object(operators, "kernel_dtypes", lambda *_: set(EVERY_DTYPE)):
        assert backend.probe(Device(device)) is None
    return backend


@pytest.mark.parametrize("device", ["mlu", "sdaa", "gcu", "iluvatar_gpu"])
def test_a_plugins_flash_attention_is_never_called(device):
    assert probed(device).implementation("attention") is None


def test_flash_attention_needs_sm_80_and_goes_around_paddles_dispatcher():
    backend, x = probed("gpu"), paddle.ones([1, 2, 2, 8], "float16")
    with mock.patch("paddle.device.cuda.get_device_capability", return_value=(7, 5)):
        assert "SM 8.0, and this GPU has 7.5" in backend.implementation("attention").reason
    with mock.patch("paddle.device.cuda.get_device_capability", return_value=(8, 0)):
        assert backend.implementation("attention") == "Paddle's flash_attn"
    with mock.patch("paddle._C_ops.flash_attn", return_value=[x]) as kernel:
        assert backend.attention(x, x[:, :, :1], x[:, :, :1], True, None, 8**-0.5) is x
    assert kernel.call_args.args[3:] == (None, None, 0.0, True, False, False, "")


@pytest.mark.parametrize("dtype", sorted(EVERY_DTYPE))
def test_the_gpus_norm_gets_only_what_it_computes(dtype):
    x = paddle.ones([2, 4], dtype)
    with mock.patch.object(operators, "fused_rms_norm", return_value=x):
        result = probed("gpu").rms_norm(x, x[0], 1e-6)
    assert isinstance(result, Refusal) == (dtype in ("float16", "float64"))


@pytest.mark.ranks(2, emulate="npu", devices=[2, 3])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_rotary_takes_float32_tables_and_is_kept_from_auto_cast(dtype):
    def kernel(x, sin, cos, use_neox_rotary_style):
        assert amp.autocast_dtype() is None and x.dtype == sin.dtype == cos.dtype
        return [x]

    x, table = paddle.ones([1, 2, 1, 8], dtype), paddle.ones([1, 2, 1, 8])
    fused = mock.patch("paddle.incubate.nn.functional.fused_rotary_position_embedding", kernel)
    with fused, paddle.amp.auto_cast():
        assert probed("gpu").rotary_mul(x, table, table, "half") is x


def test_an_xpus_scaled_moments_are_not_saved_without_their_scales(tmp_path):
    layer = paddle.nn.Linear(2, 2)
    optimizer = paddle.optimizer.AdamW(parameters=layer.parameters())
    on_xpu = mock.patch("paddle.base.core.is_compiled_with_xpu", return_value=True)
    with variables(xpu_adamw_moment_dtype="fp16"), on_xpu:
        for call in (checkpoint.save, checkpoint.load):
            checkpoint.save(tmp_path / "model", layer)
            with pytest.raises(UnsupportedError, match=r"SCALE_VALUE.*paddle\.save"):
                call(tmp_path / "model", layer, optimizer)
