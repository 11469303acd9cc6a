"""The decoder at each level of `group_sharded_parallel`, against itself on one rank."""

import dataclasses
import functools

import numpy as np
import paddle
import pytest
import ranks
from meshes import FOUR, NPU, THREE, named, use_mesh
from paddle.distributed.sharding import group_sharded_parallel
from tiny_models import CONFIGS, filled, rows

import vendor_layers as vl
from vendor_layers import checkpoint, mpu
from vendor_layers.checkpoint.formats.native import manifest
from vendor_layers.core.sharding_levels import LEVELS
from vendor_layers.paddle_internals.optimizer_state import OptimizerState

XPU = pytest.mark.ranks(2, emulate="xpu", env=ranks.EXACT_ON_XPU, initialize=False)
levels = pytest.mark.parametrize("level", LEVELS)
KINDS = {
    "tied": dataclasses.replace(CONFIGS["gemma_like"], num_hidden_layers=2, windows=(3, None)),
    # One key-value head, which every tensor rank holds.
    "shared_head": dataclasses.replace(
        CONFIGS["plain"], num_hidden_layers=2, num_key_value_heads=1
    ),
    "experts": dataclasses.replace(CONFIGS["experts"], num_hidden_layers=2, router_aux_loss_coef=0),
}


def adamw(model):
    """Its rules by name must reach the runs of parameters too."""
    trained = [p for p in model.parameters() if not p.stop_gradient]
    matrices = {p.name for p in trained if p.ndim > 1}
    return paddle.optimizer.AdamW(
        0.01,
        parameters=trained,
        epsilon=1e-3,
        weight_decay=2.0,
        apply_decay_param_fun=matrices.__contains__,
        grad_clip=paddle.nn.ClipGradByGlobalNorm(0.5),
    )


def train(model, optimizer, steps):
    """In two micro-batches."""
    losses = []
    for step in steps:
        batch = rows(12, seed=step)
        mine = np.array_split(np.arange(12), mpu.get_data_parallel_world_size())
        parts = np.array_split(mine[mpu.get_data_parallel_rank()], 2)
        losses.append(model.forward_backward([[x[own] for x in batch] for own in parts]))
        optimizer.step()
        optimizer.clear_grad()
    return [loss.item() for loss in losses]


@functools.cache
def on_one_rank(kind):
    mpu.destroy_model_parallel()
    model = filled(KINDS[kind])
    weights = {name: p.numpy() for name, p in model.named_parameters()}
    return weights, train(model, adamw(model), range(4))


def start(kind, level, mesh, **options):
    (weights, _), mesh = on_one_rank(kind), dict(mesh)
    built = {key: mesh.pop(key) for key in ("sequence_parallel", "recompute") if key in mesh}
    use_mesh(**mesh)
    model = filled(KINDS[kind], weights, **built)
    if level is None:
        return model, adamw(model), None
    sizes = {"segment_size": 12, "buffer_max_size": 300}
    return group_sharded_parallel(model, adamw(model), level, **sizes | options)


def assert_losses(found, kind, steps):
    np.testing.assert_allclose(found, [on_one_rank(kind)[1][n] for n in steps], rtol=0, atol=2e-5)


def state_size(optimizer):
    state = OptimizerState(optimizer)
    return sum(int(slot.size) for p in state.parameters for slot in state.slots(p).values())


@THREE
@NPU
@XPU
@levels
def test_each_level_trains_as_one_rank_does_and_resumes_on_another_mesh(level, shared_path):
    model, optimizer, _ = start("tied", level, {})
    assert_losses(train(model, optimizer, [0, 1]), "tied", [0, 1])
    count, whole = mpu.get_data_parallel_world_size(), sum(p.size for p in model.parameters())
    assert state_size(optimizer) < 2 * whole * 1.3 / count
    checkpoint.save(shared_path, model, optimizer)
    assert len(manifest.read(shared_path).files) >= 2 * count, "some rank has written no state"

    model, optimizer, _ = start("tied", None, {"tensor": count})
    checkpoint.load(shared_path, model, optimizer)
    assert_losses(train(model, optimizer, [2]), "tied", [2])
    checkpoint.save(shared_path, model, optimizer)

    model, optimizer, _ = start("tied", LEVELS[LEVELS.index(level) - 1], {})
    checkpoint.load(shared_path, model, optimizer)
    assert_losses(train(model, optimizer, [3]), "tied", [3])


@FOUR
@levels
@pytest.mark.parametrize(
    ("kind", "mesh"),
    [
        ("shared_head", {"tensor": 2, "sequence_parallel": True, "recompute": True}),
        ("tied", {"context": 2, "sharding": 2}),
        ("experts", {"expert": 2}),
        ("tied", {"sharding": 2}),
    ],
    ids=lambda value: value if isinstance(value, str) else named(value),
)
@pytest.mark.exhaustive(where="-os$|(context2|tied-sharding2).*-os_g$")
def test_each_level_beside_another_axis(level, kind, mesh, shared_path):
    model, optimizer, _ = start(kind, level, mesh)
    assert_losses(train(model, optimizer, [0, 1]), kind, [0, 1])
    checkpoint.save(shared_path, model, optimizer)
    model, optimizer, _ = start(kind, "p_g_os", {"tensor": 2})
    checkpoint.load(shared_path, model, optimizer)
    assert_losses(train(model, optimizer, [2, 3]), kind, [2, 3])


@FOUR
def test_only_the_first_level_takes_a_pipeline(shared_path):
    model, optimizer, _ = start("tied", "os", {"pipeline": 2})
    assert_losses(train(model, optimizer, [0, 1]), "tied", [0, 1])
    checkpoint.save(shared_path, model, optimizer)
    model, optimizer, _ = start("tied", "os_g", {})
    checkpoint.load(shared_path, model, optimizer)
    assert_losses(train(model, optimizer, [2, 3]), "tied", [2, 3])
    for level in LEVELS[1:]:
        with pytest.raises(vl.errors.UnsupportedError, match='Use the level "os"'):
            start("tied", level, {"pipeline": 2})


@THREE
def test_the_ranks_may_generate_texts_of_different_lengths_at_the_last_level():
    weights, _ = on_one_rank("tied")
    mpu.destroy_model_parallel()
    wanted = filled(KINDS["tied"], weights).generate([[1, 2]], 3, temperature=0, stop_tokens=[])
    model, *_ = start("tied", "p_g_os", {})
    length = 1 + mpu.get_data_parallel_rank()
    found = model.generate([[1, 2]], length, temperature=0, stop_tokens=[])
    paddle.distributed.barrier()
    assert found == [wanted[0][:length]]
