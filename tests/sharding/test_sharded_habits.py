"""What loops do around `group_sharded_parallel`, besides training one model."""

import paddle
import pytest
from meshes import ME, NPU, TWO, use_mesh
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.sharding import group_sharded_parallel
from support import close, draw, tensor

from vendor_layers.errors import UsageError


class Block(nn.Layer):
    """It keeps a loss of its own, as a router does, which backward reaches before its output."""

    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, x):
        scores = self.gate(x)
        self.penalty = self.up(x).square().sum()
        return paddle.tanh(paddle.matmul(scores, self.gate.weight.T))


def stack(seed=0, is_alone=False):
    model = nn.Sequential(Block(), Block(), Block())
    for number, parameter in enumerate(model.parameters()):
        parameter.set_value(tensor(draw(*parameter.shape, seed=100 * seed + number) / 2))
        parameter.no_sync = is_alone
    return model


def sgd(model):
    return paddle.optimizer.SGD(0.1, model.parameters())


def sharded(level="p_g_os", seed=0, optimizer=sgd):
    model = stack(seed)
    return group_sharded_parallel(model, optimizer(model), level, segment_size=1)[:2]


def batch(seed):
    return tensor(draw(2, 3, seed=seed))


def assert_same(model, alone):
    getattr(model, "get_all_parameters", lambda: None)()
    for found, wanted in zip(model.parameters(), alone.parameters(), strict=True):
        close(found, wanted.numpy(), 1e-5)


def with_penalties(model, x):
    return model(x).sum() + sum(b.penalty for b in model.sublayers() if isinstance(b, Block))


def with_gradient_penalty(model, x):
    (slope,) = paddle.grad(model(x).sum(), x, create_graph=True)
    return model(x.detach()).sum() + slope.square().sum()


def recomputed_without_reentry(model, x):
    return fleet.utils.recompute(model, x, use_reentrant=False).sum()


@TWO
@pytest.mark.parametrize(
    "loss", [with_penalties, with_gradient_penalty, recomputed_without_reentry]
)
def test_backward_may_enter_a_block_by_another_way(loss):
    use_mesh()
    (model, optimizer), alone = sharded(), stack(is_alone=True)
    loss(model, batch(ME)).backward()
    optimizer.step()
    ((loss(alone, batch(0)) + loss(alone, batch(1))) * 0.5).backward()
    sgd(alone).step()
    assert_same(model, alone)


@NPU
@paddle.no_grad()
def test_a_block_that_was_fetched_ahead_does_not_undo_a_load():
    use_mesh()
    (model, _), other = sharded(), stack(1, is_alone=True)
    for _ in range(2):
        model(batch(0))
    model.set_state_dict(other.state_dict())
    for _ in range(2):
        close(model(batch(0)), other(batch(0)).numpy(), 1e-5)


@TWO
@NPU
def test_a_rank_that_waits_in_one_models_step_serves_another_model():
    use_mesh()
    (student, optimizer), (teacher, _) = sharded(), sharded(seed=1)
    alone, alone_teacher = stack(is_alone=True), stack(1, is_alone=True)

    def loss(student, teacher):
        with paddle.no_grad():
            target = teacher(batch(0))
        return (student(batch(0)) - target).square().sum()

    if ME == 0:
        loss(student, teacher).backward()
    optimizer.step()
    (loss(alone, alone_teacher) * 0.5).backward()
    sgd(alone).step()
    assert_same(student, alone)


@TWO
def test_the_optimizers_wrapper_passes_on_a_scheduler_and_a_load():
    def momentum(model):
        return paddle.optimizer.Momentum(0.1, parameters=model.parameters())

    def run(model, optimizer):
        optimizer.set_lr_scheduler(paddle.optimizer.lr.StepDecay(0.3, 1))
        for step in range(3):
            (loss := model(batch(step)).sum()).backward()
            optimizer.minimize(loss) if step else optimizer.step()
            optimizer.clear_grad()
            state = optimizer.state_dict()
            getattr(optimizer, "load_state_dict", optimizer.set_state_dict)(  # new in Paddle 3.3
                {k: v if isinstance(v, dict) else v * 0.5 for k, v in state.items()}
            )
        return model

    use_mesh()
    alone = stack(is_alone=True)
    assert_same(run(*sharded("os_g", optimizer=momentum)), run(alone, momentum(alone)))


@NPU
def test_a_cast_after_the_call_keeps_master_weights_or_is_refused():
    def adam(model):
        return paddle.optimizer.AdamW(parameters=model.parameters())

    use_mesh()
    model, optimizer = paddle.amp.decorate(*sharded("os_g", optimizer=adam), "O2", "float16")
    model(batch(ME).astype("float16")).sum().backward()
    optimizer.step()
    assert optimizer.state_dict().get("master_weights")
    assert model.to(dtype="float32").parameters()[0].dtype == paddle.float32

    model, _ = sharded()
    model.to(paddle.get_device(), "float32")
    model.get_all_parameters()
    with pytest.raises(UsageError, match="before group_sharded_parallel"):
        model.to(dtype="float16")
    assert_same(model, stack(is_alone=True))


@TWO
def test_a_parameter_that_is_not_whole_gives_no_array():
    use_mesh()
    with pytest.raises(UsageError, match="get_all_parameters"):
        sharded()[0].parameters()[0].numpy()


@TWO
def test_the_last_level_takes_only_each_ranks_own_optimizer_state():
    use_mesh()
    model, optimizer = sharded(optimizer=lambda m: paddle.optimizer.Adam(parameters=m.parameters()))
    model(batch(ME)).sum().backward()
    optimizer.step()
    optimizer.set_state_dict(state := optimizer.state_dict())
    for slot in state.values():
        paddle.distributed.broadcast(slot, 0)
    with pytest.raises(UsageError, match="the same optimizer state"):
        optimizer.set_state_dict(state)
