"""Each vendor's device keeps to its own kernels and collectives."""

import paddle
import paddle.distributed as dist
import pytest
import ranks
from support import variables

import vendor_layers as vl
from vendor_layers.errors import FallbackError
from vendor_layers.paddle_internals.operators import kernel_dtypes
from vendor_layers.testing.emulator import tables

ON = {device: pytest.mark.ranks(2, emulate=device) for device in ("mlu", "sdaa", "gcu")}
ON["xpu"] = ranks.ON_EXACT_XPU
TITLES = {"xpu": "P800", "mlu": "MLU", "sdaa": "SDAA", "gcu": "GCU"}
# From the vendors' runtime.cc, and Paddle's ToBKCLDataType.
LACKS = {"xpu": {"int8"}, "mlu": {"bfloat16", "float64", "bool"}, "sdaa": {"bool"}, "gcu": {"bool"}}
PAST_OUR_REFUSAL = {"VENDOR_LAYERS_STRICT": "1", "VENDOR_LAYERS_BACKEND": "native"}  # to train


def on_every_device(test):
    for mark in ON.values():
        test = mark(test)
    return test


@on_every_device
def test_in_strict_mode_tanh_runs_and_digamma_is_refused():
    device, x = vl.get_env_device(), paddle.ones([2])
    with variables(VENDOR_LAYERS_STRICT="1"):
        assert paddle.tanh(x).tolist() == pytest.approx([0.761594] * 2)
        with pytest.raises(
            FallbackError, match=f"digamma in float32.*{TITLES[device]} has no such"
        ):
            paddle.digamma(x)
    table = tables.shipped("p800" if device == "xpu" else device)["kernels"]
    for name in ("softmax", "tanh", "matmul", "take_along_axis"):
        assert kernel_dtypes(name, device) == set(table.get(name, ())), name


@on_every_device
def test_collectives_take_only_the_librarys_dtypes():
    refused = set()
    for dtype in ("bool", "int8", "uint8", "int64", "float16", "bfloat16", "float64"):
        x = paddle.to_tensor([dist.get_rank()], "float32", paddle.CPUPlace()).astype(dtype)
        x = x._copy_to(paddle.ones([1]).place, True)
        try:
            dist.broadcast(x, 1)
        except RuntimeError as error:
            assert f"do not take {dtype}" in str(error)
            refused.add(dtype)
        else:
            assert x.cpu().astype("float32").item() == 1
    assert refused == LACKS[vl.get_env_device()]


@ON["gcu"]
def test_a_gcu_all_reduces_in_32_bits():
    x = paddle.to_tensor([1 + 2.0**-40], "float64")
    dist.all_reduce(x)
    assert x.item() == 2


@ON["gcu"]
def test_a_gcus_kernels_that_throw_are_named():
    x = paddle.to_tensor([[1.0, 2.0]], stop_gradient=False)
    refused = pytest.raises(FallbackError, match=r"tanh_grad.*without implementing it")
    with variables(**PAST_OUR_REFUSAL), refused:
        paddle.tanh(x).backward(x.detach())


@ON["gcu"]
def test_with_the_flag_of_enflames_image_a_slice_is_a_copy_and_needs_no_fill():
    x, one = paddle.to_tensor([[1.0, 2.0]], stop_gradient=False), paddle.ones([1, 1])
    with variables(**PAST_OUR_REFUSAL):
        with pytest.raises(FallbackError, match="fill in float32"):
            x[:, :1].backward(one)
        paddle.set_flags({"FLAGS_use_stride_kernel": False})
        try:
            with pytest.raises(FallbackError, match=r"slice_grad.*without implementing it"):
                x[:, :1].backward(one)
        finally:
            paddle.set_flags({"FLAGS_use_stride_kernel": True})
