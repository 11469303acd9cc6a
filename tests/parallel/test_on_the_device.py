"""On the emulated Ascend no axis falls back to the CPU, and only experts' counts are awaited."""

import dataclasses

import llama
import numpy as np
import paddle
import pytest
import stages
from meshes import FOUR_NPUS, named, use_mesh

import vendor_layers as vl
from vendor_layers import mpu
from vendor_layers.testing import emulator

CONFIG = llama.Config(14, 16, 12, 2, 4, 2, head_dim=16, shared_expert_intermediate_size=8)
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
    model = stages.StagedLlama(dataclasses.replace(CONFIG, tp_2d="x" in mesh, num_experts=experts))
    schedule, reducer = mpu.pipeline_schedule(model, MICRO_BATCHES), mpu.GradientReducer(model)
    ids = paddle.to_tensor(np.random.default_rng(0).integers(0, 14, [MICRO_BATCHES, 7]))
    missing = missing_kernels()
    for level in ("O0", "O1", "O2"):
        optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
        if level == "O2":
            paddle.amp.decorate(model, optimizer, level, "bfloat16")
        paddle.ones([1])  # a wait counts only if the device has work
        before = own_waits()
        with paddle.amp.auto_cast(level != "O0", level=level, dtype="bfloat16"):
            loss = schedule.forward_backward_pipeline([ids, ids])
        assert own_waits() - before == (experts and 2 * MICRO_BATCHES)
        assert reducer.step(optimizer, max_norm=1.0) and 2 < loss.item() < 3
        optimizer.clear_grad()
    assert missing_kernels() == missing
