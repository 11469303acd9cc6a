"""Fleet's own PipelineLayer, schedules and optimizer, against a plain loop on one rank."""

from unittest import mock

import numpy as np
import paddle
import pytest
from axes import assert_close
from meshes import FOUR, FOUR_NPUS, ME, NPU, THREE, WORLD, start_fleet, use_mesh
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer, SharedLayerDesc

import vendor_layers as vl
from vendor_layers import mpu, ops
from vendor_layers.errors import UsageError
from vendor_layers.mesh.axes import at_degree_one
from vendor_layers.mesh.records import shard_of
from vendor_layers.paddle_internals.layers import named_tensors
from vendor_layers.resolver import resolve

WORDS, HIDDEN, LENGTH, LIMIT = 11, 6, 5, 0.05


class Words(vl.VocabParallelEmbedding):
    def forward(self, ids):
        return mpu.scatter_to_sequence_parallel_region(super().forward(ids.flatten()))

    def head(self, x):
        return mpu.parallel_matmul(x, self.weight, sequence_parallel=True)

    def again(self, x):
        return x + mpu.reduce_scatter_to_sequence_parallel_region(self.head(x) @ self.weight)


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.norm = ops.RMSNorm(HIDDEN, sequence_parallel=True)
        self.up = vl.ColumnSequenceParallelLinear(HIDDEN, 7, gather_output=False)
        self.down = vl.RowSequenceParallelLinear(7, HIDDEN, input_is_parallel=True)

    def forward(self, x):
        return x + self.down(paddle.tanh(self.up(self.norm(x))))


def loss_of(logits, labels):
    return mpu.vocab_parallel_cross_entropy(logits, labels.flatten()).mean()


def build(blocks, tied_midway=False, **options):
    def words(use=None):
        return SharedLayerDesc("words", Words, use, "weight", WORDS, HIDDEN)

    layers = [words(), *[LayerDesc(Block)] * blocks, words(Words.head)]
    if tied_midway:
        layers.insert(blocks // 2 + 1, words(Words.again))
    return PipelineLayer(layers, loss_fn=loss_of, seg_method="layer:Block", **options)


def optimizer_of(model):
    clip = nn.ClipGradByGlobalNorm(LIMIT)
    return paddle.optimizer.SGD(2.0, model.parameters(), grad_clip=clip)


def batch(step, rows, length=LENGTH):
    ids = np.random.default_rng(step).integers(0, WORDS, [2, rows, length])
    return [paddle.to_tensor(part) for part in ids]


def assert_same_weights(model, dense, of=lambda parameter: parameter):
    wholes = named_tensors(dense)
    for name, parameter in named_tensors(model).items():
        shard = shard_of(parameter)
        wanted = shard.layout.take(of(wholes[name]).numpy(), shard.degree, shard.rank)
        assert_close(of(parameter), wanted)


def loss_scaler():
    # Paddle turns its scaler off on the CPU, although all that it needs works there.
    with mock.patch("paddle.amp.grad_scaler._dygraph_tracer"):
        return fleet.distributed_scaler(paddle.amp.GradScaler(True, 64, decr_every_n_nan_or_inf=1))


def train_and_compare(micro_batches, blocks, scaler=None, **options):
    model = build(blocks, **options)
    with at_degree_one(keeping=()):
        dense = build(blocks, options.get("tied_midway", False))
    assert_same_weights(model, dense)
    schedule = fleet.distributed_model(model)
    optimizer, plain = fleet.distributed_optimizer(optimizer_of(model)), optimizer_of(dense)
    data, rank = mpu.get_data_parallel_world_size(), mpu.get_data_parallel_rank()
    calls = resolve().calls
    for step in range(2):
        ids, labels = batch(step, data * micro_batches)
        mine = [part[rank * micro_batches : (rank + 1) * micro_batches] for part in (ids, labels)]
        with at_degree_one(keeping=()):
            wanted = loss_of(dense(mine[0]), mine[1]).item()
            loss_of(dense(ids), labels).backward()
            assert np.sqrt(sum((p.grad.numpy() ** 2).sum() for p in dense.parameters())) > LIMIT
            plain.step()
            plain.clear_grad()
        assert schedule.eval_batch(mine, compute_loss=True).item() == pytest.approx(wanted, 1e-5)
        assert all(layer.training for layer in schedule.sublayers())
        in_place = calls["accumulate_weight_gradient"]
        assert schedule.train_batch(mine, optimizer, scaler=scaler).item() == pytest.approx(
            wanted, 1e-5
        )
        is_ours = resolve().device == "cpu" or mpu.get_tensor_model_parallel_world_size() > 1
        if is_ours and micro_batches > 1 and any(isinstance(b, Block) for b in model.sublayers()):
            assert calls["accumulate_weight_gradient"] > in_place
        assert_same_weights(model, dense)
    used = [entry["ranks"] for entry in vl.explain().to_dict()["collectives"]]
    stages = mpu.get_pipeline_model_parallel_group().ranks
    assert len(stages) == 1 or stages in used
    return schedule, optimizer, mine


@FOUR
@FOUR_NPUS
def test_one_forward_one_backward_with_sequence_parallel_recompute_and_a_scaler():
    start_fleet(2, 3, tensor=2)
    recompute = {"recompute_interval": 1, "recompute_ctx": {"mp_group": None}}
    scaler = loss_scaler()
    schedule, optimizer, data = train_and_compare(3, 3, scaler, **recompute)
    before = [parameter.numpy() for parameter in schedule.parameters()]
    if ME == 0:  # an overflow on one rank of one stage
        schedule.parameters()[-1].register_hook(lambda grad: grad * float("inf"))
    schedule.train_batch(data, optimizer, scaler=scaler)
    assert all(map(np.array_equal, before, [p.numpy() for p in schedule.parameters()]))
    assert scaler.state_dict()["scale"].item() == 32


@FOUR
def test_with_data_ranks_and_a_loss_that_is_scaled_late():
    start_fleet(2, 2, delay_scale_loss=True)
    train_and_compare(2, 2)


@THREE
def test_fewer_micro_batches_than_stages_and_a_weight_on_every_stage():
    start_fleet(3, 2, use_batch_p2p_comm=False)
    train_and_compare(2, 3, tied_midway=True)


@THREE
@FOUR_NPUS
@pytest.mark.parametrize(
    ("rounds", "options", "kind"),
    [
        (2, {}, "PipelineParallelWithInterleave"),
        (
            2,
            {"overlap_p2p_comm": True, "use_batch_p2p_comm": False},
            "PipelineParallelWithInterleave",
        ),
        (1, {}, "PipelineParallelWithInterleaveFthenB"),
        (1, {"best_unbalanced_scheduler": True}, "VPPFhenBInBalancedMemory"),
    ],
    ids=["interleaved", "overlapped", "forward-first", "balanced"],
)
@pytest.mark.exhaustive(where="npu-(?!overlapped)")
def test_interleaved(rounds, options, kind):
    start_fleet(WORLD, rounds * WORLD, **options)
    schedule, *_ = train_and_compare(rounds * WORLD, 2 * WORLD + 1, num_virtual_pipeline_stages=2)
    assert type(schedule).__name__ == kind


@THREE
@NPU
@pytest.mark.exhaustive(where="npu")
def test_dualpipev_with_a_weight_on_two_ranks_and_recompute():
    start_fleet(
        WORLD, 2 * WORLD, use_dualpipev=True, overlap_p2p_comm=True, use_batch_p2p_comm=False
    )
    recompute = {"recompute_interval": 1, "recompute_ctx": {"mp_group": None}}
    options = {"use_dualpipev": True, "tied_midway": True} | recompute
    schedule, *_ = train_and_compare(2 * WORLD, 2 * WORLD + 1, **options)
    assert type(schedule).__name__ == "DualPipeVParallel"


@FOUR
@pytest.mark.exhaustive
def test_dualpipev_with_sequence_parallel_and_a_scaler():
    start_fleet(2, 5, tensor=2, use_dualpipev=True, delay_scale_loss=True)
    train_and_compare(5, 4, loss_scaler(), use_dualpipev=True)


@THREE
@pytest.mark.parametrize(("has_reducer", "virtual"), [(False, 1), (True, 1), (True, 2)])
def test_tied_gradients_accumulate_over_batches_of_different_lengths(has_reducer, virtual):
    use_mesh(pipeline=3)
    model = build(6, num_virtual_pipeline_stages=virtual)
    with at_degree_one(keeping=()):
        dense = build(6)
    schedule = mpu.pipeline_schedule(model, 6)
    tied = list(model.shared_layers.parameters())
    reducer = mpu.GradientReducer(model, tied=tied) if has_reducer else None
    for length in (4, 6):
        ids, labels = batch(0, 6, length)
        schedule.eval_batch(batch(1, 6, length + 1), compute_loss=True)
        schedule.forward_backward_pipeline([ids, labels], None)
        if reducer:
            reducer.finish()
        with at_degree_one(keeping=()):
            loss_of(dense(ids), labels).backward()
        assert_same_weights(model, dense, of=lambda parameter: parameter.grad)


@THREE
def test_train_batch_on_one_stage():
    if not hasattr(fleet.meta_parallel, "NoPipelineParallel"):
        pytest.skip("this Paddle has no schedule for one stage")
    start_fleet(1, 2, tensor=3)
    train_and_compare(2, 1)


@THREE
def test_the_seed_decides_the_weights():
    found = []
    for seed in (1, 2, 1):
        use_mesh(pipeline=3, seed=seed)
        found.append(build(3).parameters()[-2].numpy())
    assert np.array_equal(found[0], found[2]) and not np.allclose(found[0], found[1])


@FOUR
def test_refusals():
    use_mesh(pipeline=2)
    with pytest.raises(UsageError, match="Use 3 stages"):
        mpu.pipeline_schedule(build(4, num_virtual_pipeline_stages=2), 4)
    with pytest.raises(UsageError, match="the mesh has 2"):
        build(4, num_stages=4)
    with pytest.raises(UsageError, match="at most 1 stages"):
        build(1)
    with pytest.raises(UsageError, match="Expected fleet's PipelineLayer"):
        mpu.pipeline_schedule(Block(), 4)


@FOUR
def test_stages_that_disagree_about_the_micro_batches_are_named():
    use_mesh(pipeline=2)
    count = 2 + mpu.is_pipeline_last_stage()
    schedule = mpu.pipeline_schedule(build(2), count)
    with pytest.raises(UsageError, match=r"have \[2, 3\] micro-batches"):
        schedule.forward_backward_pipeline(batch(0, count))
