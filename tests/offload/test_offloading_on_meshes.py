"""All three ways at once, in our decoder, on each axis."""

import zlib

import paddle
import pytest
from meshes import NPU, named, use, use_mesh
from offload_support import assert_same, reported
from paddle.distributed import fleet, sharding

from vendor_layers import checkpoint, models, mpu, offload

pytestmark = NPU
SIZES = 64, 64, 96, 4, 4, 2
FURTHER = [
    {"tensor": 2, "sequence_parallel": True},
    *({axis: 2} for axis in ("pipeline", "context", "expert")),
    *({"level": level} for level in ("os", "os_g", "p_g_os")),
]
MESHES = [
    {"pipeline": 2, "recompute": True},
    *(pytest.param(mesh, marks=pytest.mark.exhaustive) for mesh in FURTHER),
]


def trained(is_offloaded, path, num_experts=0, wrap=None, level=None, **options):
    mpu.model_parallel_manual_seed(0)
    config = models.Config(*SIZES, num_experts=num_experts, tie_word_embeddings=True)
    model = models.CausalLM(config, **options)
    optimizer = paddle.optimizer.AdamW(0.01, parameters=model.parameters())
    paddle.amp.decorate(model, optimizer, "O2", "bfloat16")
    if level:
        options = {"offload": is_offloaded, "segment_size": 64}
        _, optimizer, _ = sharding.group_sharded_parallel(model, optimizer, level, **options)
    reducer, optimizer = mpu.GradientReducer(model), wrap(optimizer) if wrap else optimizer
    if is_offloaded and not level:
        offload.optimizer_state(optimizer)
    if is_offloaded:
        offload.master_remainders(optimizer)
        offload.activations(model.model.layers)
    losses, ids = [], (paddle.arange(128) * (3 + mpu.get_data_parallel_rank())).numpy() % 64
    for step in range(2):
        loss = model.forward_backward([(rows, rows) for rows in ids.reshape(2, 2, 32)])
        losses.append(loss.item())
        reducer.step(optimizer, max_norm=0.5)
        optimizer.clear_grad()
        checkpoint.save(path, model, optimizer)
        if not step:
            checkpoint.load(path, model, optimizer)
    if is_offloaded:
        assert not [way for way in offload.__all__ if not reported(way)]
    files = {file.name: zlib.crc32(file.read_bytes()) for file in path.rglob("*.safetensors")}
    assert len(files) >= 2
    return losses, files


@pytest.mark.parametrize("mesh", MESHES, ids=named)
def test_two_steps_around_a_checkpoint(mesh, shared_path):
    mesh = dict(mesh)
    options = {
        key: mesh.pop(key) for key in ("sequence_parallel", "recompute", "level") if key in mesh
    }
    options["num_experts"] = 2 * ("expert" in mesh)
    use_mesh(**mesh)
    wanted = trained(False, shared_path / "plain", **options)
    assert_same(trained(True, shared_path / "ours", **options), wanted)


@pytest.mark.exhaustive
def test_fleets_sharded_optimizer(shared_path):
    use(sharding=2)
    wanted = trained(False, shared_path / "plain", wrap=fleet.distributed_optimizer)
    assert_same(trained(True, shared_path / "ours", wrap=fleet.distributed_optimizer), wanted)
