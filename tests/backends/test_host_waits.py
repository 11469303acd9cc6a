"""On an accelerator, forward and backward never wait, and a bad input still stops the update."""

import contextlib

import numpy as np
import paddle
import pytest
from support import close, draw, fill, from_all, share, tensor

import vendor_layers as vl
from vendor_layers import mpu
from vendor_layers.errors import UsageError
from vendor_layers.tensors.deferred import pending_checks
from vendor_layers.testing import emulator

pytestmark = [
    pytest.mark.ranks(2, emulate="npu", devices=[2, 3]),
    pytest.mark.ranks(2, tensor=1, emulate="npu", devices=[2, 3]),
]


@contextlib.contextmanager
def waits(count):
    paddle.ones([1])  # a wait counts only if the device has work
    before = emulator.host_waits()
    yield
    assert emulator.host_waits() - before == count


class Model(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.embed, self.loss = vl.VocabParallelEmbedding(8, 4), vl.ParallelCrossEntropy()
        self.norm = vl.ops.RMSNorm(4, sequence_parallel=True)
        self.head = vl.ColumnSequenceParallelLinear(4, 8, gather_output=False)

    def forward(self, ids, targets):
        x = self.norm(mpu.scatter_to_sequence_parallel_region(self.embed(ids)))
        return self.loss(self.head(x), targets).mean()


def ids(*values):
    return paddle.to_tensor([1, 7, *values])


def weights(model):
    return [parameter.numpy() for parameter in model.parameters()]


@pytest.mark.parametrize("scaled", [False, True])
def test_a_step_with_accumulation_waits_once(scaled):
    model, batch = Model(), ids(0, 3)
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
    reducer, scaler = mpu.GradientReducer(model), paddle.amp.GradScaler(scaled, 8.0, 2.0, 0.5, 1)
    for step in range(1, 8):
        with waits(0):
            for _ in range(5):
                scaler.scale(model(batch, batch)).backward()
        is_checked = step in (1, 2, 4)  # in which the replicas are compared
        with contextlib.nullcontext() if is_checked else waits(1):
            assert reducer.step(optimizer, max_norm=1.0, scaler=scaler)
            optimizer.clear_grad()


def test_a_step_without_a_reducer_adds_no_wait():
    model, x = vl.ops.RMSNorm(4, sequence_parallel=True), tensor(draw(3, 4))
    optimizer = paddle.optimizer.SGD(0.1, model.parameters())
    for step in range(1, 8):
        with contextlib.nullcontext() if step in (1, 2, 4) else waits(0):
            model(x).sum().backward()
            optimizer.step()


UPDATES = {
    "step": lambda reducer, optimizer: reducer.step(optimizer),
    "clip": lambda reducer, optimizer: reducer.clip_grad_norm(1.0),
    "finish": lambda reducer, optimizer: reducer.finish(),
}


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize(("token", "target"), [(8, 0), (-3, 0), (0, 2**40), (0, -1)])
def test_an_id_out_of_range_stops_every_rank_before_the_update(update, token, target):
    model = Model()
    optimizer, reducer = paddle.optimizer.SGD(1.0, model.parameters()), mpu.GradientReducer(model)
    before, is_culprit = weights(model), mpu.get_data_parallel_rank() == 0
    wrong, right = (ids(token * is_culprit, 0), ids(target * is_culprit, -100)), [ids(0, 0)] * 2
    with waits(0):
        for batch in (right, wrong, right):
            model(*batch).backward()
    message = f"{token or target} is out of range" if is_culprit else "failed on another rank"
    with pytest.raises(UsageError, match=message):
        UPDATES[update](reducer, optimizer)
    np.testing.assert_equal(weights(model), before)
    optimizer.clear_grad()
    model(*right).backward()
    assert reducer.step(optimizer)


@pytest.mark.parametrize("scaled", [False, True])
def test_without_a_reducer_the_optimizer_raises_and_the_result_is_nan_meanwhile(scaled):
    layer, scaler = vl.VocabParallelEmbedding(8, 4), paddle.amp.GradScaler(scaled)
    optimizer, before = paddle.optimizer.SGD(1.0, layer.parameters()), weights(layer)
    out = layer(ids(9))
    assert np.isnan(out.numpy()).all(1).tolist() == [False, False, True]
    scaler.scale(out.square().sum()).backward()
    with pytest.raises(UsageError, match="token id 9 is out of range"):
        scaler.step(optimizer)
    np.testing.assert_equal(weights(layer), before)


def test_a_frozen_embedding_raises_at_once_unless_the_process_trains(monkeypatch, shared_path):
    layer = vl.VocabParallelEmbedding(8, 4)
    layer.weight.stop_gradient = True
    monkeypatch.setattr(pending_checks, "has_settled", False)
    with pytest.raises(UsageError, match="9 is out of range"):
        layer(ids(9))
    paddle.optimizer.SGD(1.0, vl.Linear(1, 1).parameters()).step()
    wrong = ids(9)
    with waits(0):
        layer(wrong)
    with pytest.raises(UsageError, match="9 is out of range"):
        vl.checkpoint.save(shared_path, layer)


def test_inference_raises_at_once():
    model = Model()
    for batch in ((ids(8, 0), ids(0, 0)), (ids(0, 0), ids(8, 0))):
        with paddle.no_grad(), pytest.raises(UsageError, match="8 is out of range"):
            model(*batch)
    model.eval()
    with pytest.raises(UsageError, match="8 is out of range"):
        model.embed(ids(8))


@pytest.mark.ranks(2, emulate="npu", devices=[2, 3])
def test_whole_logits_are_refused_before_the_update_and_shards_that_are_alike_are_not():
    optimizer, target = paddle.optimizer.SGD(1.0, vl.Linear(1, 1).parameters()), ids(0, 3)
    row = np.arange(8.0) * np.ones((4, 1))
    for logits in (row * 0, share(np.hstack([row, row[:, ::-1]]), 1)):
        mpu.vocab_parallel_cross_entropy(tensor(logits), target)
        optimizer.step()
    mpu.vocab_parallel_cross_entropy(tensor(row), target)
    with pytest.raises(UsageError, match="whole, not shards"):
        optimizer.step()


@pytest.mark.ranks(4, tensor=2, emulate="npu", env={"FLAGS_NPU_MC2": "1"})
@pytest.mark.parametrize("update", ["step", "finish"])
def test_a_gradient_that_one_rank_edits_after_its_bucket_began_is_reduced_as_edited(update):
    layer, rank = vl.ops.RMSNorm(4, 0.0, sequence_parallel=True), paddle.distributed.get_rank()
    fill(layer.weight, np.zeros(4))
    reducer = mpu.GradientReducer(layer)
    layer(tensor(draw(3, 4, seed=rank))).sum().backward()
    if rank == 3:
        layer.weight.grad.scale_(5)
    expected = sum(from_all(layer.weight.grad.numpy(), paddle.distributed.get_group(0))) / 2
    UPDATES[update](reducer, paddle.optimizer.SGD(1.0, layer.parameters()))
    close(layer.weight.grad, expected)
    if update == "step":
        close(layer.weight, -expected)
        assert reducer.grad_norm == pytest.approx(np.linalg.norm(expected), 1e-5)
