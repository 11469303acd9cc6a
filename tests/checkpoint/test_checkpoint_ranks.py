"""Runs that stop at one mesh and go on at another, on real ranks."""

import checkpoint_first_runs
import checkpoint_models as models
import numpy as np
import paddle
import psutil
import pytest
from checkpoint_first_runs import BITS, FOLDER, bfloat16_layer
from paddle import nn
from paddle.distributed import fleet

import vendor_layers as vl
from vendor_layers import checkpoint, mpu
from vendor_layers.checkpoint.formats.native import manifest
from vendor_layers.checkpoint.live.coordinator import Coordinator
from vendor_layers.comm import mailboxes
from vendor_layers.errors import CheckpointError, CollectiveError
from vendor_layers.mesh.axes import at_degree_one

RANK = paddle.distributed.get_rank()
TWO, THREE, FOUR = (pytest.mark.ranks(count) for count in (2, 3, 4))
NPU = pytest.mark.ranks(2, emulate="npu")
pytestmark = pytest.mark.needs(folder=checkpoint_first_runs.folder)


def use(tensor, pipeline=1):
    mpu.destroy_model_parallel()
    mpu.initialize_model_parallel(tensor, pipeline)


def barrier():
    mailboxes.exchange(paddle.distributed.get_group(), "a barrier", None)


def two_more_steps(source):
    for kind in models.MODELS:
        model, optimizer = models.build(kind, seed=1)
        checkpoint.load(FOLDER / source / kind, model, optimizer)
        models.train(model, optimizer, range(3, 5))
        models.assert_matches(model, optimizer, np.load(FOLDER / f"{kind}.npz"))


@TWO
def test_two_refuse_a_split_that_is_not_declared():
    layer = nn.Linear(4, 4)
    layer.weight.is_distributed = True
    with pytest.raises(vl.VendorLayersError, match="layout of weight is unknown"):
        checkpoint.save(FOLDER / "undeclared", layer)
    layer = vl.ColumnParallelLinear(4, 4 + 2 * RANK, has_bias=False)
    with pytest.raises(CheckpointError, match="do not hold all of weight"):
        checkpoint.save(FOLDER / "undeclared", layer)
    assert not (FOLDER / "undeclared").exists()


@TWO
def test_two_refuse_different_paths():
    model = models.fill(models.MLP())
    with pytest.raises(CheckpointError, match="same path"):
        checkpoint.save(FOLDER / f"apart-{RANK}", model)
    for name in ("apart-0", "apart-1"):
        checkpoint.save(FOLDER / name, model)
    with pytest.raises(vl.VendorLayersError, match="different checkpoints"):
        checkpoint.load(FOLDER / f"apart-{RANK}", model)


@TWO
def test_two_change_nothing_if_only_one_finds_a_fault():
    path = FOLDER / "one-bad"
    checkpoint.save(path, models.fill(models.MLP()))
    if RANK == 0:
        (file,) = path.glob("*/model-rank00001.safetensors")
        file.write_bytes(file.read_bytes()[:-1] + b"\x55")
    barrier()
    model = models.fill(models.MLP(), seed=1)
    before = models.snapshot(model)
    with pytest.raises(CheckpointError, match=r"rank00001\.safetensors has been altered"):
        checkpoint.load(path, model)
    models.assert_same_bits(models.snapshot(model), before)


@TWO
def test_two_time_out_a_save_that_one_rank_enters(shared_path):
    path, model = shared_path / "lonely", models.fill(models.MLP())
    checkpoint.save(path, model)
    before = sorted(path.rglob("*"))
    if RANK == 0:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("VENDOR_LAYERS_TIMEOUT", "0.3")
            with pytest.raises(CollectiveError, match=r"rank 1 to join checkpoint\.save"):
                checkpoint.save(path, model)
    barrier()
    assert sorted(path.rglob("*")) == before
    if RANK:  # take the message that was left, since other tests use these ranks
        Coordinator().together("checkpoint.save", list)


@NPU
def test_npu_resume_from_the_cpu():
    two_more_steps("cpu")


@THREE
def test_three_resume():
    two_more_steps("cpu")


@THREE
def test_three_keep_empty_shards():
    model = models.fill(models.MLP(width=2))
    optimizer = paddle.optimizer.Adam(
        paddle.optimizer.lr.StepDecay(0.1, 1), parameters=model.parameters()
    )
    models.train(model, optimizer, range(1))
    checkpoint.save(FOLDER / "empty", model, optimizer)
    other = models.MLP(width=2)
    fresh = paddle.optimizer.Adam(
        paddle.optimizer.lr.StepDecay(0.1, 1), parameters=other.parameters()
    )
    checkpoint.load(FOLDER / "empty", other, fresh)
    assert other.up.weight.shape == [8, int(RANK < 2)]
    found, expected = models.snapshot(other, fresh), models.snapshot(model, optimizer)
    # Paddle counts no steps for an empty shard, so rank 2 now has the others' count.
    names = [name for name in expected if RANK < 2 or "pow" not in name]
    models.assert_same_bits({n: found[n] for n in names}, {n: expected[n] for n in names})
    assert found["up.weight/beta1_pow_acc"] == pytest.approx(0.9**2)


@FOUR
def test_four_resume():
    two_more_steps("cpu")


@FOUR
def test_four_resume_from_the_npu():
    two_more_steps("npu")


@FOUR
def test_four_keep_the_bits_of_bfloat16_and_convert_it_by_value():
    layer = bfloat16_layer()
    checkpoint.load(FOLDER / "bfloat16-2", layer)
    assert layer.weight.dtype == paddle.bfloat16
    np.testing.assert_array_equal(layer.weight.numpy(), np.split(BITS, 4, 1)[RANK])
    checkpoint.save(FOLDER / "bfloat16-4", layer)
    with at_degree_one():
        whole = vl.ColumnParallelLinear(4, 8, has_bias=False)
    checkpoint.load(FOLDER / "bfloat16-4", whole)
    assert whole.weight.numpy()[0, :3].tolist() == [1.0, -2.5, float("inf")]
    whole.to(dtype="bfloat16")
    checkpoint.load(FOLDER / "bfloat16-4", whole)
    assert whole.weight.dtype == paddle.bfloat16
    np.testing.assert_array_equal(whole.weight.numpy(), BITS)


@FOUR
def test_four_read_only_their_own_bytes_and_still_find_damage():
    path = FOLDER / "wide"
    layer = vl.ColumnParallelLinear(256, 1024, has_bias=False)
    process = psutil.Process()
    before = process.io_counters().read_chars
    checkpoint.load(path, layer)
    before += next(path.glob("*/rank00000.json")).stat().st_size
    quarter = 256 * 1024
    assert quarter <= process.io_counters().read_chars - before < 1.1 * quarter
    whole = np.arange(256 * 1024, dtype="float32").reshape(256, 1024)
    np.testing.assert_array_equal(layer.weight.numpy(), np.split(whole, 4, 1)[RANK])
    with pytest.raises(CheckpointError, match="weight fails its checksum"):
        checkpoint.load(FOLDER / "wide-damaged", layer)
    np.testing.assert_array_equal(layer.weight.numpy(), np.split(whole, 4, 1)[RANK])


@FOUR
def test_four_resume_as_two_by_two():
    use(2)
    assert mpu.get_data_parallel_world_size() == 2
    two_more_steps("cpu")


def pipeline(stages, seed, virtual=None):
    paddle.distributed.ParallelEnv._device_id = 0  # Paddle sets none on the CPU
    describe, shared = fleet.meta_parallel.LayerDesc, fleet.meta_parallel.SharedLayerDesc
    layers = [
        shared("embed", vl.VocabParallelEmbedding, None, "weight", 11, 8),
        *(describe(models.MLP, 5 + index) for index in range(4)),
        shared("embed", vl.VocabParallelEmbedding, lambda layer, x: x, "weight", 11, 8),
    ]
    model = fleet.meta_parallel.PipelineLayer(
        layers,
        stages,
        fleet.get_hybrid_communicate_group().topology(),
        seg_method="layer:MLP",
        num_virtual_pipeline_stages=virtual,
    )
    return models.fill(model, seed), paddle.optimizer.AdamW(parameters=model.parameters())


def stored_bytes(path):
    contents = manifest.read(path)
    return {
        (stored.name, piece.rank): (path / piece.file).read_bytes()[piece.offset :][
            : stored.size_of(piece)
        ]
        for _, stored in contents
        for piece in stored.pieces
    }


@FOUR
def test_four_change_pipeline_stages_and_back():
    use(2, 2)
    model, optimizer = pipeline(2, seed=0)
    sum((parameter**2).sum() for parameter in model.parameters()).backward()
    optimizer.step()
    staged = models.snapshot(model, optimizer)
    assert len(model.parameters()) == 9  # of 17
    checkpoint.save(FOLDER / "stages-2", model, optimizer)
    tensors = manifest.read(FOLDER / "stages-2").tensors["model"]
    stages = [tensors[f"{name}.weight"].stages for name in ("1.up", "4.up", "shared_layers.embed")]
    assert stages == [(0,), (1,), (0, 1)]

    model, optimizer = pipeline(2, seed=1, virtual=2)
    checkpoint.load(FOLDER / "stages-2", model, optimizer)
    checkpoint.save(FOLDER / "stages-virtual", model, optimizer)
    assert stored_bytes(FOLDER / "stages-virtual") == stored_bytes(FOLDER / "stages-2")

    use(2, 1)
    model, optimizer = pipeline(1, seed=2)
    checkpoint.load(FOLDER / "stages-2", model, optimizer)
    joined = models.snapshot(model, optimizer)
    assert len(joined) == 17 * 5
    models.assert_same_bits({name: joined[name] for name in staged}, staged)
    checkpoint.save(FOLDER / "stages-1", model, optimizer)

    use(2, 2)
    model, optimizer = pipeline(2, seed=3)
    checkpoint.load(FOLDER / "stages-1", model, optimizer)
    models.assert_same_bits(models.snapshot(model, optimizer), staged)


@FOUR
def test_four_give_stages_that_reuse_a_name_their_own_values():
    use(2, 2)
    model = models.fill(models.MLP(), seed=mpu.get_pipeline_model_parallel_rank())
    checkpoint.save(FOLDER / "reused", model)
    checkpoint.load(FOLDER / "reused", other := models.MLP())
    models.assert_same_bits(models.snapshot(other), models.snapshot(model))
    use(2, 1)
    with pytest.raises(CheckpointError, match=r"up\.weight .* pipeline axis.*name layers"):
        checkpoint.load(FOLDER / "reused", models.MLP())


@FOUR
def test_four_move_state_that_is_sharded_over_the_data_group():
    mpu.destroy_model_parallel()
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": 2, "sharding_degree": 2}
    fleet.init(is_collective=True, strategy=strategy, log_level="WARNING")
    mpu.initialize_model_parallel()
    model, optimizer = models.build("mlp", seed=1)
    optimizer = fleet.distributed_optimizer(optimizer)
    checkpoint.load(FOLDER / "cpu" / "mlp", model, optimizer)
    with vl.retrofit():
        models.train(model, optimizer, [3], split_batch=False)
    assert 4 < len(models.snapshot(model, optimizer)) < 4 * 5
    checkpoint.save(FOLDER / "sharded", model, optimizer)
    assert len(list((FOLDER / "sharded").glob("*/optimizer-*"))) > 2

    use(4)
    model, optimizer = models.build("mlp", seed=2)
    checkpoint.load(FOLDER / "sharded", model, optimizer)
    models.train(model, optimizer, [4])
    models.assert_matches(model, optimizer, np.load(FOLDER / "mlp.npz"))
