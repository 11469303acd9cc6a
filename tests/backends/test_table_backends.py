"""Cambricon, Tecorigin and Enflame on the emulator: what the kit does not look at."""

import numpy as np
import paddle
import pytest
from support import close, draw, reference, tensor, variables

import vendor_layers as vl
from vendor_layers import ops
from vendor_layers.testing import emulator

ROPES = {
    "mlu": "fused_rope",
    "sdaa": "custom_fused_rotary_position_embedding",
    "gcu": "fused_rotary_embedding_gcu",
}


@pytest.mark.ranks(2, emulate="mlu")
@pytest.mark.ranks(2, emulate="sdaa")
@pytest.mark.ranks(2, emulate="gcu")
def test_the_vendors_rotary_runs_and_leaves_its_inputs_as_they_were():
    device = vl.get_env_device()
    for heads in (3, 4):
        arrays = draw(2, 5, heads, 128), *draw(2, 1, 5, 1, 128)
        given, (y, gradients) = (
            [tensor(a, False) for a in arrays],
            reference.rotary_mul(*arrays, "half"),
        )
        with variables():
            before = emulator.calls[ROPES[device]]
            close(ops.rotary_mul(*given), y)
            assert (vl.explain().backend, emulator.calls[ROPES[device]]) == (device, before + 1)
            np.testing.assert_equal([x.numpy() for x in given], list(arrays))
            given[0].stop_gradient = False
            ops.rotary_mul(*given).backward(tensor(y))
            close(given[0].grad, gradients(y)[0])
            assert ("has no gradient" in str(vl.explain())) == (device == "gcu")
            assert emulator.calls[ROPES[device]] == before + 1 + (device != "gcu")
            with paddle.no_grad(), paddle.amp.auto_cast(level="O2"):
                close(ops.rotary_mul(*given), y)


@pytest.mark.ranks(2, emulate="gcu")
def test_a_padded_query_never_sees_later_keys():
    zeros = paddle.zeros([1, 4, 1, 16], "float16")
    value = zeros + paddle.to_tensor([1, 1, 100, 100], "float16").reshape([4, 1, 1])
    padding = paddle.to_tensor([[[[-65504, -65504, 0, 0]]]], "float16")
    with variables(VENDOR_LAYERS_STRICT="1"):
        out = ops.attention(zeros, zeros, value, causal=True, mask=padding)
    assert out.numpy()[0, :, 0, 0].tolist() == [1, 1, 100, 100]
