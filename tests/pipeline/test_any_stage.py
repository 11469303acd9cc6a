"""Uneven micro-batches, unused inputs and frozen stages, on every schedule and transport.

The reference is NumPy's, in float64.
"""

import numpy as np
import paddle
import pytest
from axes import assert_close, draw
from meshes import FOUR, FOUR_NPUS, ME, NPU, THREE, TWO, WORLD, start_fleet, use_mesh
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer
from paddle.distributed.fleet.meta_parallel.pp_utils.forward_backward_overlap_utils import (
    ScheduleNode,
)
from support import variables

import vendor_layers as vl
from vendor_layers import checkpoint, mpu
from vendor_layers.backends.cpu.shared_memory import SharedMemoryCommunicator
from vendor_layers.comm import Communicator, mailboxes
from vendor_layers.errors import UsageError
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.paddle_internals.layers import named_tensors
from vendor_layers.testing import assert_matches_dense

WIDTH, LIMIT = 4, 0.01


def linear(seed):
    start = nn.initializer.Assign(draw(WIDTH, WIDTH, seed=seed).astype("float32") / 2)
    return nn.Linear(WIDTH, WIDTH, start, bias_attr=False)


class Part(nn.Layer):
    """The first makes an image, which the last uses only in micro-batches of an even length."""

    def __init__(self, number, count):
        super().__init__()
        self.number, self.is_last, self.text = number, number == count - 1, linear(number)
        if number == 0:
            self.image = linear(99)

    def forward(self, passed):
        if self.number == 0:
            return self.text(passed), self.image(passed), None, paddle.ones([0, 2], "int64")
        text, image, *rest = passed.values() if isinstance(passed, dict) else passed
        text = paddle.tanh(self.text(text))
        if self.is_last:
            return text + image if text.shape[1] % 2 == 0 else text
        # The stages do not all pass the same thing.
        return {"text": text, "image": image} if self.number % 2 else (text, image, *rest)


def loss_of(out, labels):
    return ((out - labels) * (out - labels)).mean()


def numpy_gradients(count, batches):
    """The mean loss, and the gradient of each weight that has one."""
    weights = [draw(WIDTH, WIDTH, seed=seed) / 2 for seed in range(count)]
    losses, found = [], {}
    for x, labels in batches:
        has_image, x, labels = x.shape[1] % 2 == 0, x.reshape(-1, WIDTH), labels.reshape(-1, WIDTH)
        seen = [x, x @ weights[0]]
        for weight in weights[1:]:
            seen.append(np.tanh(seen[-1] @ weight))
        error = seen[-1] + has_image * (x @ draw(WIDTH, WIDTH, seed=99) / 2) - labels
        losses.append((error**2).mean())
        grad = 2 * error / error.size / len(batches)
        terms = {"0.image.weight": x.T @ grad} if has_image else {}
        for n in reversed(range(count)):
            grad = grad * (1 - seen[n + 1] ** 2) if n else grad
            terms[f"{n}.text.weight"], grad = seen[n].T @ grad, grad @ weights[n].T
        found |= {name: found.get(name, 0) + term for name, term in terms.items()}
    return np.mean(losses), found


def build(count, **options):
    parts = [LayerDesc(Part, number, count) for number in range(count)]
    return PipelineLayer(parts, loss_fn=loss_of, seg_method="layer:Part", **options)


def micro_batches(lengths):
    shapes = [(1 + n % 2, length, WIDTH) for n, length in enumerate(lengths)]
    return [(draw(*shape, seed=n), draw(*shape, seed=50 + n)) for n, shape in enumerate(shapes)]


def as_data(batches):
    return [[paddle.to_tensor(x, "float32") for x in side] for side in zip(*batches, strict=True)]


def check_every_kind_of_batch(model, schedule, count, size):
    tensors = named_tensors(model)
    ragged, never_an_image = [2 + n for n in range(size)], [3 + 2 * (n % 2) for n in range(size)]
    for lengths, frozen in [(ragged, 0), (never_an_image, 0), (ragged[::-1], count - 1)]:
        for name, parameter in tensors.items():
            parameter.clear_gradient(False)
            parameter.stop_gradient = int(name.partition(".")[0]) < frozen
        batches = micro_batches(lengths)
        loss, gradients = numpy_gradients(count, batches)
        found = schedule.forward_backward_pipeline(as_data(batches), None)
        assert found.item() == pytest.approx(loss, 1e-5)
        for name, parameter in tensors.items():
            if parameter.stop_gradient or name not in gradients:
                assert parameter.grad is None, name
            else:
                assert_close(parameter.grad, gradients[name])


@TWO
@THREE
@NPU
@pytest.mark.parametrize("is_v", [False, True], ids=["1F1B", "DualPipeV"])
def test_ragged_unused_and_frozen(is_v):
    use_mesh(pipeline=WORLD)
    count, size = WORLD * (1 + is_v), 2 * WORLD + 1
    model = build(count, use_dualpipev=is_v)
    schedule = mpu.pipeline_schedule(model, size)
    assert (type(schedule).__name__ == "DualPipeVParallel") == is_v
    check_every_kind_of_batch(model, schedule, count, size)


@THREE
@pytest.mark.parametrize(
    ("size", "options"),
    [
        (7, {"p2p_cache_shape": False}),
        (6, {"overlap_p2p_comm": True, "use_batch_p2p_comm": False, "enable_dynamic_shape": True}),
        (3, {}),
        (4, {"best_unbalanced_scheduler": True}),
    ],
    ids=["interleaved", "overlapped", "forward-first", "balanced"],
)
def test_ragged_unused_and_frozen_on_virtual_stages(size, options):
    start_fleet(3, size, **options)
    model = build(6, num_virtual_pipeline_stages=2)
    check_every_kind_of_batch(model, fleet.distributed_model(model), 6, size)


class Blocking(SharedMemoryCommunicator):
    """As a transport that has only `run_transfer`: each send waits for its receiver."""

    buffers_sends = False
    run_started_transfers = Communicator.run_started_transfers
    run_post_note, run_read_note = Communicator.run_post_note, Communicator.run_read_note


@THREE
@pytest.mark.exhaustive(where="gloo")
@pytest.mark.parametrize("transport", ["gloo", "blocking"])
def test_other_transports(transport, monkeypatch):
    use_mesh(pipeline=3)
    with variables(VENDOR_LAYERS_BACKEND="native" if transport == "gloo" else "cpu"):
        if transport == "blocking":
            monkeypatch.setattr(ParallelGroup().dispatcher.backend, "communicator", Blocking)
        for options in ({"use_dualpipev": True}, {"num_virtual_pipeline_stages": 2}):
            model = build(6, **options)
            check_every_kind_of_batch(model, mpu.pipeline_schedule(model, 6), 6, 6)
        comm = ParallelGroup(mpu.get_pipeline_model_parallel_group()).comm
        assert comm.transport == "gloo" or isinstance(comm, Blocking)


@TWO
@NPU
def test_a_stage_goes_on_before_the_next_has_received():
    """Stage 1 does not enter the schedule until stage 0 is in its second micro-batch."""
    use_mesh(pipeline=2)
    model, group, calls = build(2), mpu.get_pipeline_model_parallel_group(), []
    schedule, batches = mpu.pipeline_schedule(model, 2), micro_batches([2, 3])
    schedule.forward_backward_pipeline(as_data(batches), None)  # in which the stages connect

    def meet(*_):
        calls.append(len(calls) == 1 and mailboxes.exchange(group, "a test", None))

    if ME == 0:
        model.run_function[0].register_forward_pre_hook(meet)
    if ME == 1:
        mailboxes.exchange(group, "a test", None)
    loss = schedule.forward_backward_pipeline(as_data(batches), None)
    assert loss.item() == pytest.approx(numpy_gradients(2, batches)[0], 1e-5)


@TWO
@NPU
@pytest.mark.exhaustive(where="npu-(groups|train_batch)")
@pytest.mark.parametrize("loop", ["plain", "groups", "reducer", "train_batch"])
def test_a_frozen_stage_steps_with_an_optimizer_of_no_parameters(loop, shared_path):
    start_fleet(2, 2) if loop == "train_batch" else use_mesh(pipeline=2)
    model, batches = build(2), micro_batches([2, 3])
    for parameter in model.parameters():
        parameter.stop_gradient = ME == 0
    trained = [p for p in model.parameters() if not p.stop_gradient]
    given = [{"params": trained}] if loop == "groups" else trained
    clip = nn.ClipGradByGlobalNorm(LIMIT)
    # With so large an epsilon, the first step of Adam is that of SGD.
    optimizer = paddle.optimizer.AdamW(1e5, 0.0, 0.0, 1e4, given, 0.0, grad_clip=clip)
    before = {name: p.numpy() for name, p in named_tensors(model).items()}
    if loop == "train_batch":
        wrapped = fleet.distributed_optimizer(optimizer)
        fleet.distributed_model(model).train_batch(as_data(batches), wrapped)
    else:
        reducer = mpu.GradientReducer(model) if loop == "reducer" else None
        mpu.pipeline_schedule(model, 2).forward_backward_pipeline(as_data(batches), None)
        reducer.step(optimizer) if reducer else optimizer.step()
    grad = numpy_gradients(2, batches)[1]["1.text.weight"]
    step = 10 * grad * LIMIT / np.linalg.norm(grad)
    for name, parameter in named_tensors(model).items():
        assert_close(parameter, before[name] - step * ME)
    if loop == "reducer":
        checkpoint.save(shared_path / "step", model, optimizer)
        checkpoint.load(shared_path / "step", model, optimizer)


@TWO
def test_a_profile_pairs_each_receive_with_its_send():
    use_mesh(pipeline=2)
    model, data = build(2), as_data(micro_batches([2, 3]))
    schedule = mpu.pipeline_schedule(model, 2)
    with vl.profile() as result:
        schedule.forward_backward_pipeline(data, None)
    mine, theirs = (result.ranks[rank]["meetings"] for rank in (ME, 1 - ME))
    # A wait can be put down to a rank only if both have the meeting under one key.
    for kind in ("read_note", "receive"):
        keys = {key for key, (name, *_) in mine.items() if name == kind}
        assert keys and keys <= set(theirs)


@TWO
def test_dualpipev_reads_an_iterator_once_and_evaluates():
    use_mesh(pipeline=2)
    model, batches = build(4, use_dualpipev=True), micro_batches([2, 3, 4, 5])
    schedule, (inputs, labels) = mpu.pipeline_schedule(model, 4), as_data(batches)
    wanted = pytest.approx(numpy_gradients(4, batches)[0], 1e-5)
    assert schedule.eval_batch(zip(inputs, labels, strict=True), True).item() == wanted
    outputs = schedule.eval_batch([inputs, labels])
    assert model.training and all(p.grad is None for p in model.parameters())
    assert (
        outputs == [] if ME else np.mean(list(map(float, map(loss_of, outputs, labels)))) == wanted
    )
    assert (
        schedule.forward_backward_pipeline(zip(inputs, labels, strict=True), None).item() == wanted
    )


class Node(nn.Layer):
    def __init__(self, number):
        super().__init__()
        self.number, self.text = number, linear(number)

    def forward(self, x):
        x = self.text(x[0] if isinstance(x, list) else x)
        return paddle.tanh(x) if self.number else x

    def build_schedule_node(self):
        return ScheduleNode(self.forward)


class NodeLoss(nn.Layer):
    def build_schedule_node(self):
        return ScheduleNode(
            lambda out, labels: loss_of(out[0] if isinstance(out, list) else out, labels)
        )


class Overlapping(PipelineLayer):
    def overlapped_forward_backward(
        self, ahead, inputs, loss, behind, old_loss, grads, scaler, **_
    ):
        grads = behind.backward(grads if old_loss is None else old_loss.backward(scaler=scaler))
        out = ahead.forward(inputs)
        return [out], None if loss is None else loss.forward(out), grads


@TWO
def test_dualpipev_with_a_model_that_overlaps_its_own_passes():
    use_mesh(pipeline=2)
    layers, batches = [LayerDesc(Node, n) for n in range(4)], micro_batches([3, 5, 7, 3, 5])
    model = Overlapping(layers, loss_fn=NodeLoss(), use_dualpipev=True)
    found = mpu.pipeline_schedule(model, 5).forward_backward_pipeline(as_data(batches), None)
    loss, gradients = numpy_gradients(4, batches)
    assert found.item() == pytest.approx(loss, 1e-5)
    for name, parameter in named_tensors(model).items():
        assert_close(parameter.grad, gradients[name])


class Routed(nn.Layer):
    def __init__(self):
        super().__init__()
        self.experts = vl.MixtureOfExperts(WIDTH, 6, 3, shared_intermediate_size=5)

    def forward(self, passed):
        x, balance = passed if isinstance(passed, tuple) else (passed, 0)
        out, own = self.experts(x)
        return x + out, balance + own


@FOUR
@FOUR_NPUS
@pytest.mark.exhaustive(where="npu")
def test_dualpipev_with_split_experts():
    use_mesh(pipeline=2, expert=2)

    def build_routed():
        layers = [LayerDesc(Routed) for _ in range(4)]
        return PipelineLayer(
            layers, loss_fn=lambda out, y: loss_of(out[0], y) + out[1], use_dualpipev=True
        )

    rows = 3 + mpu.get_data_parallel_rank()
    batch = [draw(rows, WIDTH, seed=seed + rows).astype("float32") for seed in (0, 10)]
    assert_matches_dense(build_routed, batch)


@TWO
def test_refusals_of_dualpipev():
    use_mesh(pipeline=2)
    with pytest.raises(UsageError, match="Use at least 4"):
        mpu.pipeline_schedule(build(4, use_dualpipev=True), 3)
    start_fleet(2, 4)
    with pytest.raises(UsageError, match="Set it for both"):
        fleet.distributed_model(build(4, use_dualpipev=True))
