"""Replicas that differ: each comes back, and another mesh gets the right one or a refusal."""

import json

import checkpoint_models as models
import numpy as np
import paddle
import pytest
from checkpoint_files import refusal, succeeds
from paddle import nn
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer, SharedLayerDesc
from safetensors.numpy import load_file
from test_checkpoint_ranks import FOUR, RANK, barrier, use

import vendor_layers as vl
from vendor_layers import checkpoint, mpu
from vendor_layers.comm import mailboxes
from vendor_layers.errors import CheckpointError


def everyones(array):
    return np.array(mailboxes.exchange(paddle.distributed.get_group(), "a test", array.tolist()))


def version(path):
    return json.loads((path / "manifest.json").read_text())["version"]


def assert_comes_back(path, run, fresh):
    checkpoint.save(path, *run)
    checkpoint.load(path, *fresh)
    models.assert_same_bits(models.snapshot(*fresh), models.snapshot(*run))


def with_adam(model, rate=0.1):
    return model, paddle.optimizer.Adam(rate, parameters=model.parameters())


@FOUR
def test_one_bit_of_one_replica_is_kept(shared_path):
    use(2)
    model = models.fill(models.MLP(64))
    checkpoint.save(path := shared_path / "a", model)
    assert version(path) == 2
    if RANK == 3:
        values = model.up.weight.numpy().copy()
        values[3, 5] = np.nextafter(values[3, 5], 9, dtype="float32")
        model.up.weight.set_value(values)
    assert_comes_back(path, [model], [models.MLP(64)])
    assert version(path) == 3
    use(4)
    with pytest.raises(CheckpointError, match=r"up\.weight in .* data axis.*first_copy"):
        checkpoint.load(path, models.MLP(64))
    checkpoint.load(path, other := models.MLP(64), first_copy=True)
    models.assert_same_bits(models.snapshot(other), models.snapshot(models.fill(models.MLP(64))))
    if RANK == 0:
        command = "reshard", path, shared_path / "b", "--degree", 1
        assert "--first-copy" in refusal(*command)
        succeeds(*command, "--first-copy")
        assert version(shared_path / "b") == 2
        assert "in 2 copies" in succeeds("inspect", path)
        (file,) = path.glob("*/model-rank00003.safetensors")
        file.write_bytes(file.read_bytes()[:-1] + b"\x55")
        assert "fails its checksum" in refusal("inspect", path)
    barrier()


@FOUR
def test_experts_keep_their_own_shapes_moments_and_rates(shared_path):
    def build(seed):
        data = mpu.get_data_parallel_rank()
        model = nn.LayerList([nn.Linear(2, 3 + data), nn.Linear(2, 2)])
        for parameter in model.parameters():
            parameter.no_sync = True
        model.register_buffer("slopes", paddle.full([1 + RANK], seed + RANK, "int64"))
        return with_adam(models.fill(model, seed + data), 0.1 * (seed + data))

    use(2)
    model, optimizer = build(1)
    for layer in list(model)[: 1 + mpu.get_data_parallel_rank()]:  # one has had no token
        layer(paddle.ones([1, 2])).square().sum().backward()
    optimizer.step()
    assert_comes_back(shared_path, (model, optimizer), fresh := build(5))
    assert fresh[1].get_lr() == optimizer.get_lr()


@FOUR
def test_a_data_ranks_own_layer_is_resharded_within_that_rank(shared_path):
    def build(seed):
        layer = vl.ColumnParallelLinear(2, 6, has_bias=False)
        return models.fill(layer, seed + mpu.get_data_parallel_rank())

    use(2)
    checkpoint.save(shared_path, build(0))
    use(1, 2)
    checkpoint.load(shared_path, layer := build(7))
    models.assert_same_bits(models.snapshot(layer), models.snapshot(build(0)))


@FOUR
def test_running_statistics_come_back_or_are_averaged(shared_path):
    use(1)
    norm = nn.BatchNorm1D(3)
    norm(paddle.to_tensor(np.random.default_rng(RANK).normal(RANK, 2, (5, 3)), "float32"))
    assert_comes_back(shared_path / "a", [norm], [nn.BatchNorm1D(3)])
    means = {name: everyones(norm.state_dict()[name]).mean(0) for name in ("_mean", "_variance")}
    use(2)
    checkpoint.load(shared_path / "a", norm)
    succeeds("reshard", shared_path / "a", shared_path / str(RANK), "--degree", 1)
    for found in (models.snapshot(norm), load_file(shared_path / f"{RANK}/model.safetensors")):
        for name, mean in means.items():
            np.testing.assert_array_equal(found[name], mean.astype("float32"))


class Ends(nn.Layer):
    """Only `weight` is tied. The first stage trains `positions`, and the last `norm`."""

    def __init__(self, has_bias):
        super().__init__()
        self.weight, self.positions = self.create_parameter([4, 4]), self.create_parameter([4])
        self.norm = nn.LayerNorm(4)
        self.bias = self.create_parameter([4]) if has_bias else 0.0

    def forward(self, x):
        return x @ self.weight + self.positions + self.bias

    def head(self, x):
        return self.norm(x) @ self.weight.t() + self.bias


def staged(stages, has_bias=False, virtual=None):
    use(1, stages)
    mpu.model_parallel_manual_seed(0)
    first, last = (SharedLayerDesc("ends", Ends, f, has_bias=has_bias) for f in (None, Ends.head))
    layers = [first, *(LayerDesc(nn.Linear, 4, 4) for _ in range(6)), last]
    cuts = {"seg_method": "layer:Ends|Linear", "num_virtual_pipeline_stages": virtual}
    return with_adam(PipelineLayer(layers, loss_fn=nn.MSELoss(), **cuts))


def batch():
    return [paddle.linspace(-1, 1, 16).reshape([4, 4]), paddle.eye(4)]


def train(model, optimizer):
    schedule, reducer = mpu.pipeline_schedule(model, 4, 1), mpu.GradientReducer(model)
    for _ in range(2):
        loss = schedule.forward_backward_pipeline(batch(), None)
        reducer.step(optimizer)
        optimizer.clear_grad(set_to_zero=False)
    reducer.close()
    return float(loss)


@FOUR
@pytest.mark.parametrize("cuts", [{"stages": 2}, {"stages": 4, "virtual": 2}], ids=str)
def test_a_shared_layer_goes_on_with_the_copies_that_were_trained(shared_path, cuts):
    train(*(run := staged(**cuts)))
    checkpoint.save(shared_path / "a", *run)
    before, expected = models.snapshot(*run), train(*run)
    checkpoint.load(shared_path / "a", *(run := staged(**cuts)))
    models.assert_same_bits(models.snapshot(*run), before)
    checkpoint.save(shared_path / "b", *run)  # which must remember what was trained
    for stages in {1, 2, 4} - {cuts["stages"]}:
        checkpoint.load(shared_path / "b", *(run := staged(stages)))
        assert train(*run) == pytest.approx(expected, rel=1e-5)


@FOUR
def test_two_trained_copies_fit_any_stages_but_one(shared_path):
    train(*(run := staged(2, has_bias=True)))
    checkpoint.save(shared_path, *run)
    expected = train(*run)
    checkpoint.load(shared_path, *(run := staged(4, has_bias=True)))
    assert train(*run) == pytest.approx(expected, rel=1e-5)
    with pytest.raises(CheckpointError, match=r"ends\.bias in .* pipeline axis"):
        checkpoint.load(shared_path, *staged(1, has_bias=True))
