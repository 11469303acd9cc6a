"""On the emulated Ascend no axis falls back to the CPU, and only experts' counts are awaited."""

import numpy as np
import paddle
import pytest
from meshes import FOUR_NPUS, named, use_mesh
from tiny_llama import llama

import vendor_layers as vl
from vendor_layers import mpu
from vendor_layers.testing import emulator

SETTINGS = {"head_dim": 16, "shared_expert_intermediate_size": 8, "router_aux_loss_coef": 0.01}
MICRO_BATCHES = 2


def missing_kernels():
    fallbacks = vl.explain().to_dict()["fallbacks"]
    return {f["subject"]: f["count"] for f in fallbacks if "no such kernel" in f["reason"]}


def own_waits():
    """Ascend's attention waits once in the gradient of each call."""
    return emulator.host_waits() - emulator.calls["flash_attention_npu"]


@FOUR_NPUS
@pytest.mark.parametrize(
    ("mesh", "experts"),
    [({"pipeline": 2, "context": 2}, 0), ({"x": 2, "y": 2}, 0), ({"expert": 2, "tensor": 2}, 5)],
    ids=lambda value: named(value) if isinstance(value, dict) else "",
)
def test_forward_and_backward_stay_on_the_device(mesh, experts):
    use_mesh(**mesh)
    model = llama(14, 16, 12, 2, 4, 2, num_experts=experts, **SETTINGS)
    reducer = mpu.GradientReducer(model)
    ids = paddle.to_tensor(np.random.default_rng(0).integers(0, 14, [MICRO_BATCHES, 7]))
    missing, batches = missing_kernels(), [(row, row) for row in ids.split(MICRO_BATCHES)]
    for level in ("O0", "O1", "O2"):
        optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
        if level == "O2":
            paddle.amp.decorate(model, optimizer, level, "bfloat16")
        paddle.ones([1])  # a wait counts only if the device has work
        before = own_waits()
        with paddle.amp.auto_cast(level != "O0", level=level, dtype="bfloat16"):
            loss = model.forward_backward(batches)
        assert own_waits() - before == (experts and 2 * MICRO_BATCHES)
        assert reducer.step(optimizer, max_norm=1.0) and 2 < loss.item() < 3
        optimizer.clear_grad()
    assert missing_kernels() == missing
