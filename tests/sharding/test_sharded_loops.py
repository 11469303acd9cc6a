"""Models of Paddle's own layers in loops that its hooks get wrong, against an unsharded copy."""

import copy
import gc
import inspect

import numpy as np
import paddle
import pytest
from meshes import ME, NPU, THREE, TWO, WORLD, scaler, use_mesh
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel.sharding import (
    group_sharded_optimizer_stage2,
    group_sharded_stage2,
)
from paddle.distributed.fleet.utils import mix_precision_utils
from paddle.distributed.sharding import group_sharded_parallel, save_group_sharded_model
from support import close, draw, tensor

import vendor_layers as vl
from vendor_layers import checkpoint, lora, mpu
from vendor_layers.core.sharding_levels import LEVELS
from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.paddle_internals.storage import has_value
from vendor_layers.testing import emulator

levels = pytest.mark.parametrize("level", LEVELS)


class Model(nn.Layer):
    """Its table is also its head, and it reads one block's weight without calling the block."""

    def __init__(self, width=5):
        super().__init__()
        self.table = nn.Embedding(7, width)
        self.blocks = nn.LayerList(nn.Linear(width, width) for _ in range(4))
        for seed, parameter in enumerate(self.parameters()):
            parameter.set_value(tensor(draw(*parameter.shape, seed=seed) / width**0.5))

    def forward(self, ids, chosen=(0, 1)):
        x = self.table(ids)
        for index in chosen:
            block = self.blocks[index]
            x = paddle.tanh(fleet.utils.recompute(block, x) if index else block(x))
        return paddle.matmul(x @ self.blocks[2].weight, self.table.weight, transpose_y=True)


def loss_of(model, seed, chosen=(0, 1)):
    ids = paddle.to_tensor(np.random.default_rng(seed).integers(0, 7, [3]))
    return (model(ids, chosen).astype("float32") * tensor(draw(3, 7, seed=seed), False)).sum()


def adamw(model, clip=None):
    groups = [{"params": model.parameters()[:3]}, {"params": model.parameters()[3:]}]
    groups[1]["weight_decay"] = 3.0
    return paddle.optimizer.AdamW(0.02, parameters=groups, epsilon=1e-2, grad_clip=clip)


def start(level, clip=None, scale=None, **options):
    """The sharded model, optimizer and scaler, and a model that this rank trains alone."""
    use_mesh()
    model, alone = Model(), Model()
    for parameter in alone.parameters():
        parameter.no_sync = True
    options = {"segment_size": 5, "buffer_max_size": 40} | options
    return *group_sharded_parallel(model, adamw(model, clip), level, scale, **options), alone


def assert_same(model, alone, tolerance=1e-5):
    getattr(model, "get_all_parameters", lambda: None)()
    for found, wanted in zip(model.parameters(), alone.parameters(), strict=True):
        close(found, wanted.astype("float64").numpy(), tolerance)


@THREE
@NPU
@levels
@pytest.mark.parametrize("clip", [nn.ClipGradByGlobalNorm, nn.ClipGradByNorm, nn.ClipGradByValue])
def test_ranks_may_use_other_layers_or_run_other_numbers_of_batches(level, clip):
    model, optimizer, _, alone = start(level, clip(0.3))
    reference = adamw(alone, clip(0.3))
    plans = [[(0, 1), (1, 1)], [(1, 0)], []]
    for step in range(3):
        for rank in range(WORLD):
            for number, chosen in enumerate(plans[(rank + step) % 3]):
                seed = 100 * step + 10 * rank + number
                (loss_of(alone, seed, chosen) * (1 / WORLD)).backward()
                if rank == ME:
                    loss_of(model, seed, chosen).backward()
        for each in (optimizer, reference):
            each.step()
            each.clear_grad(step == 1)
    assert_same(model, alone)


@TWO
@levels
def test_two_forwards_may_come_before_their_backwards(level):
    model, optimizer, _, alone = start(level)
    for loss in [loss_of(model, 2 * ME + n) for n in range(2)]:
        loss.backward()
    (sum(loss_of(alone, seed) for seed in range(4)) / 2).backward()
    norms = [nn.utils.clip_grad_norm_(m.parameters(), 0.5).item() for m in (model, alone)]
    assert norms[0] == pytest.approx(norms[1], 1e-5)
    optimizer.step()
    adamw(alone).step()
    assert_same(model, alone)


@NPU
@levels
@pytest.mark.parametrize("has_main_grad", [False, True])
def test_16_bit_weights_with_a_scaler_that_one_rank_overflows(level, has_main_grad, shared_path):
    use_mesh()

    def run(level):
        model = Model()
        optimizer = paddle.optimizer.AdamW(0.02, parameters=model.parameters(), epsilon=1e-2)
        scale = scaler()
        model, optimizer = paddle.amp.decorate(model, optimizer, "O2", "float16")
        if has_main_grad:
            mix_precision_utils.MixPrecisionLayer(model, "float16")
            optimizer = mix_precision_utils.MixPrecisionOptimizer(optimizer)
        reducer = None if level else mpu.GradientReducer(model)
        if level:
            model, optimizer, scale = group_sharded_parallel(
                model, optimizer, level, scale, segment_size=5
            )
        for step in range(3):
            scale.scale(
                loss_of(model, 2 * step + ME, [0]) * (1e9 if step == 1 == ME else 1)
            ).backward()
            if reducer:
                reducer.step(optimizer, scaler=scale)
            else:
                scale.unscale_(optimizer)
                scale.step(optimizer)
                scale.update()
            optimizer.clear_grad()
            if level and step == 0:
                checkpoint.save(shared_path, model, optimizer)
                checkpoint.load(shared_path, model, optimizer)
        assert scale.scale(paddle.ones([1])).item() == 512
        return model

    assert_same(run(level), run(None), 2e-3)


@NPU
def test_each_level_frees_its_share_of_the_device():
    def held():
        gc.collect()
        gc.collect()  # what the first has freed held hooks, which the collector cannot see
        paddle.device.synchronize()
        paddle.ones([1])
        return emulator.memory_allocated()

    def memory(level, **options):
        use_mesh()
        before, model = (
            held(),
            nn.Sequential(*(nn.Linear(128, 128, bias_attr=False) for _ in range(16))),
        )
        optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
        if level:
            options |= {"segment_size": 100, "buffer_max_size": 128**2}
            model, optimizer, _ = group_sharded_parallel(model, optimizer, level, **options)
        for _ in range(2):
            optimizer.clear_grad()
            emulator.reset_max_memory_allocated()
            model(paddle.ones([1, 128])).sum().backward()
            peak, after_backward = emulator.max_memory_allocated(), held()
            optimizer.step()
        return np.array([after_backward - before, peak - before]) / (16 * 16 * 128**2)

    for level, ideal in zip(LEVELS, (0.75, 0.625, 0.5), strict=True):
        assert (m := memory(level))[0] == pytest.approx(ideal, abs=0.02), (level, m)
    assert memory("p_g_os", offload=True)[0] == pytest.approx(0.25, abs=0.02)


@TWO
@NPU
def test_the_last_level_gathers_and_takes_whole_weights(shared_path):
    model, optimizer, _, alone = start("p_g_os")
    assert not has_value(model.table.weight) and has_value(model.blocks[0].bias)
    alone.blocks[0].weight.set_value(alone.blocks[0].weight * 2)
    model.set_state_dict(alone.state_dict())
    close(loss_of(model, 0), loss_of(alone, 0).numpy())
    model.get_all_parameters(convert2cpu=True)
    close(loss_of(model, 0), loss_of(alone, 0).numpy())
    save_group_sharded_model(model, str(shared_path / str(ME)), optimizer)
    for name, values in paddle.load(str(shared_path / f"{ME}/model.pdmodel")).items():
        close(values, alone.state_dict()[name].numpy())
    with pytest.raises(UsageError, match="Copy the model before"):
        copy.deepcopy(model)
    for change in (lambda: lora.attach(model, "all-linear"), lambda: vl.quantize(model, "int8")):
        with pytest.raises(UsageError, match="cannot change a model after"):
            change()


@TWO
@levels
def test_a_copy_of_the_function_from_before_the_patch_works(level):
    use_mesh()
    model, alone = Model(), Model()
    model, optimizer, _ = inspect.unwrap(group_sharded_parallel)(model, adamw(model), level)
    for each, its_optimizer in ((model, optimizer), (alone, adamw(alone))):
        loss_of(each, ME).backward()
        its_optimizer.step()
    assert_same(model, alone)


@TWO
def test_the_classes_work_with_no_mesh_and_two_optimizers():
    use_mesh()
    mpu.destroy_model_parallel()
    model, alone = Model(), Model()
    model.blocks[0].bias.set_value(model.blocks[0].bias + ME)
    halves = model.parameters()[:4], model.parameters()[4:]
    kind = group_sharded_optimizer_stage2.GroupShardedOptimizerStage2
    both = [kind(half, paddle.optimizer.SGD(0.1, half)) for half in halves]
    model = group_sharded_stage2.GroupShardedStage2(model, both)
    loss_of(model, ME).backward()
    for optimizer in both:
        optimizer.step()
    loss_of(alone, ME).backward()
    paddle.optimizer.SGD(0.1, alone.parameters()).step()
    assert_same(model, alone)


@TWO
@pytest.mark.parametrize("level", LEVELS[1:])
def test_a_loop_that_takes_its_part_of_the_gradients_for_all_is_refused(level):
    model, optimizer, *_ = start(level)
    loss_of(model, ME).backward()
    grads = [p.grad for p in model.parameters() if p.grad is not None]
    norm = sum(grad.square().sum() for grad in grads).sqrt().item()
    with paddle.no_grad():
        for grad in grads:
            grad.scale_(1 / norm)
    with pytest.raises(UsageError, match="a clip written by hand"):
        optimizer.step()

    model, optimizer, *_ = start(level)
    loss_of(model, ME).backward()
    if ME:
        optimizer.clear_grad()
    with pytest.raises(UsageError, match="Skip the backward instead"):
        optimizer.step()

    model, optimizer, *_ = start(level)
    with pytest.raises(UnsupportedError, match="A new gradient was assigned"):
        model.table.weight.grad = paddle.ones([7, 5])


@TWO
def test_what_cannot_be_combined_is_refused_at_the_start():
    def refuse(cause, level="p_g_os", model=None, optimizer=None, **options):
        model = model or Model()
        with pytest.raises((UsageError, UnsupportedError), match=cause):
            group_sharded_parallel(model, optimizer or adamw(model), level, **options)
        assert all(map(has_value, model.parameters()))

    class OwnClip(nn.ClipGradByGlobalNorm):
        def _dygraph_clip(self, pairs):
            return pairs

    use_mesh()
    model = Model()
    refuse("must be one of os, os_g, p_g_os", "stage2")
    refuse(
        "Lamb needs more",
        model=model,
        optimizer=paddle.optimizer.Lamb(parameters=model.parameters()),
    )
    refuse("OwnClip would see only", "os_g", model, adamw(model, OwnClip(1)))
    refuse(
        "fleet.distributed_optimizer",
        model=model,
        optimizer=fleet.distributed_optimizer(adamw(model)),
    )
    refuse("without DataParallel", model=paddle.DataParallel(Model()))
    refuse("not in the model", "os", optimizer=adamw(model))
    loss_of(model, 0).backward()
    refuse("has a gradient already", model=model)
    (optimizer := adamw(model)).step()
    refuse("has state already", "os", model, optimizer)
    use_mesh(tensor=2)
    refuse("neither this rank's data group", group=mpu.get_tensor_model_parallel_group())
