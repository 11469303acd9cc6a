"""A seeded draw of a model, a mesh, a level of sharding and a loop, against float64 on one rank."""

import contextlib
import functools
import itertools
import random

import meshes
import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import mix_precision_utils
from paddle.distributed.sharding import group_sharded_parallel
from support import degree, draw, fill, rank, tensor

import vendor_layers as vl
from vendor_layers import checkpoint, mpu, ops
from vendor_layers.core.sharding_levels import LEVELS
from vendor_layers.mesh.records import portion_of, shard_of
from vendor_layers.training import bucket_group
from vendor_layers.training.gradients import gradient_of
from vendor_layers.training.portions import held_values

WIDTH, HEAD, TOKENS, RATE, MOMENTUM = 6, 2, 9, 0.02, 0.5
MESHES = {
    2: [{}, {"mp": 2}, {"sep": 2}, {"sharding": 2}],
    4: [{"mp": 4}, {"mp": 2}, {"mp": 2, "sep": 2}, {"sharding": 2}, {"sep": 2}],
}


class Block(nn.Layer):
    """Two norms, five query heads with one key head that every rank holds, and two adapters."""

    def __init__(self, sequence_parallel, is_marked):
        super().__init__()
        kind = "Sequence" * sequence_parallel
        column, row = (getattr(vl, f"{side}{kind}ParallelLinear") for side in ("Column", "Row"))
        heads = {"granularity": HEAD, "kv_heads": 1}
        self.norm = ops.RMSNorm(WIDTH, sequence_parallel=sequence_parallel and is_marked)
        self.head_norm = ops.RMSNorm(HEAD, 0.1, sequence_parallel=is_marked)
        self.up = column(WIDTH, 6 * HEAD, None, True, False, output_sizes=(5 * HEAD, HEAD), **heads)
        self.down = row(5 * HEAD, WIDTH, input_is_parallel=True, **heads)
        self.adapters = nn.LayerList(vl.Linear(WIDTH, WIDTH, bias_attr=False) for _ in range(2))
        if sequence_parallel and is_marked:
            mpu.mark_partial_gradient(self.adapters)

    def forward(self, x, adapter):
        mixed = mix(self.up(self.norm(x)), self.head_norm)
        return x + self.down(mixed) + self.adapters[adapter](x)


def normalised(x, weight, epsilon):
    return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + epsilon) * weight


def mix(heads, norm):
    heads = norm(heads.reshape([0, -1, HEAD])).flatten(1)
    key = heads[:, -HEAD:].tile([1, heads.shape[1] // HEAD - 1])
    return paddle.tanh(heads[:, :-HEAD] * key)


def dense_forward(w, x, blocks, adapter):
    for n in range(blocks):
        normed = normalised(x, w[f"{n}.norm.weight"], 1e-6)
        head_norm = functools.partial(normalised, weight=w[f"{n}.head_norm.weight"], epsilon=0.1)
        mixed = mix(normed @ w[f"{n}.up.weight"] + w[f"{n}.up.bias"], head_norm)
        x = (
            x
            + mixed @ w[f"{n}.down.weight"]
            + w[f"{n}.down.bias"]
            + x @ w[f"{n}.adapters.{adapter}.weight"]
        )
    return x


class Dense:
    """The weights, and the gradients that each data rank would hold: None, or an array."""

    def __init__(self, weights, replicas):
        self.weights, self.frozen = weights, set()
        self.grads = [dict.fromkeys(weights) for _ in range(replicas)]
        self.velocity = dict.fromkeys(weights, 0.0)

    def backward(self, replica, blocks, calls):
        with on_the_cpu():
            w = {n: tensor(v, n not in self.frozen, "float64") for n, v in self.weights.items()}
            for x, grad, adapter in calls:
                out = dense_forward(w, tensor(x, True, "float64"), blocks, adapter)
                out.backward(tensor(grad, False, "float64"))
        for name, held in self.grads[replica].items():
            if w[name].grad is not None:
                self.grads[replica][name] = w[name].grad.numpy() + (0 if held is None else held)

    def clear(self, names, to_zero, replicas):
        for replica, name in itertools.product(replicas, set(names) - self.frozen):
            held = self.grads[replica][name]
            self.grads[replica][name] = held * 0 if to_zero and held is not None else None

    def finish(self):
        """Returns the norm."""
        for name in self.weights.keys() - self.frozen:
            if held := [grads[name] for grads in self.grads if grads[name] is not None]:
                for grads in self.grads:
                    grads[name] = sum(held) / len(self.grads)
        return np.sqrt(sum((grad**2).sum() for grad in self.complete().values()))

    def complete(self):
        grads = self.grads[0].items()
        return {name: grad for name, grad in grads if grad is not None and name not in self.frozen}

    def clip(self, limit):
        norm = self.finish()
        for name, grad in self.complete().items():
            for grads in self.grads:
                grads[name] = grad * min(1, limit / (norm or 1))
        return norm

    def update(self):
        for name, grad in self.complete().items():
            self.velocity[name] = MOMENTUM * self.velocity[name] + grad
            self.weights[name] = self.weights[name] - RATE * self.velocity[name]


@contextlib.contextmanager
def on_the_cpu():
    device = paddle.get_device()
    paddle.set_device("cpu")
    yield
    paddle.set_device(device)


class Loop:
    """Each event happens to both. Every rank draws the same ones."""

    def __init__(self, seed, hybrid, folder, is_marked):
        self.random, self.folder, self.saved = random.Random(seed), folder, None
        choose = self.random.choice
        self.segments = hybrid.get_sep_parallel_world_size(), hybrid.get_sep_parallel_rank()
        self.replicas, self.replica = (
            mpu.get_data_parallel_world_size(),
            mpu.get_data_parallel_rank(),
        )
        self.sequence_parallel, self.main_grad = choose([False, True]), choose([False, False, True])
        blocks = (Block(self.sequence_parallel, is_marked) for _ in range(choose([1, 2])))
        self.model = nn.LayerList(blocks)
        self.parameters = dict(self.model.named_parameters())
        whole = {
            name: draw(*shard_of(p).layout.shape, seed=n) / 3
            for n, (name, p) in enumerate(self.parameters.items())
        }
        for name, parameter in self.parameters.items():
            fill(parameter, whole[name])
        self.dense = Dense(whole, self.replicas)
        if self.main_grad:
            mix_precision_utils.MixPrecisionLayer(self.model, "float16")
        self.level = choose([None, None, *LEVELS]) if self.replicas > 1 else None
        self.keeps_whole_gradients = self.level in (None, "os")
        names, count = self.random.sample(list(whole), len(whole)), choose([1, 2, 3])
        self.shares = [names[n::count] for n in range(count)]
        self.optimizers = [self._optimizer(share) for share in self.shares]
        if self.level:
            print(self.level)
            sizes = {"segment_size": choose([0, 12]), "buffer_max_size": choose([0, 50, 10**6])}
            self.sharded, self.optimizers[0], _ = group_sharded_parallel(
                self.model, self.optimizers[0], self.level, **sizes
            )
        self.reducer = self._reducer()
        self.scaler = choose([None, None, meshes.scaler(incr_every_n_steps=2)])

    def _reducer(self):
        return mpu.GradientReducer(self.model, bucket_size=self.random.choice([1, 200, None]))

    def _optimizer(self, names):
        members = [self.parameters[name] for name in names]
        listed = self.random.choice([members, [{"params": members[:1]}, {"params": members[1:]}]])
        inner = paddle.optimizer.Momentum(RATE, MOMENTUM, listed)
        return mix_precision_utils.MixPrecisionOptimizer(inner) if self.main_grad else inner

    def backward(self):
        choose = self.random.choice
        seeds = [(self.random.randrange(10**6), choose([0, 1])) for _ in range(choose([1, 1, 2]))]
        # From the second level, the next event must be one that waits for the busy ranks.
        may_idle = self.keeps_whole_gradients or self.next_event == "step"
        idle = choose([None, None, *range(self.replicas * may_idle)])
        call = choose([mpu.checkpoint, lambda block, *inputs: block(*inputs)])
        context = choose(
            [contextlib.nullcontext, getattr(self.reducer, "no_sync", contextlib.nullcontext)]
        )
        for replica in set(range(self.replicas)) - {idle}:
            calls = [(*draw(2, TOKENS, WIDTH, seed=s + replica), adapter) for s, adapter in seeds]
            self.dense.backward(replica, len(self.model), calls)
            if replica == self.replica:
                loss = sum(self._loss(call, *arguments) for arguments in calls)
                with context():
                    (self.scaler.scale(loss) if self.scaler else loss).backward()

    def _loss(self, call, x, grad, adapter):
        x, grad = (tensor(np.array_split(a, self.segments[0])[self.segments[1]]) for a in (x, grad))
        x = mpu.scatter_to_sequence_parallel_region(x) if self.sequence_parallel else x
        for block in self.model:
            x = call(block, x, adapter)
        x = mpu.gather_from_sequence_parallel_region(x, False) if self.sequence_parallel else x
        return (x * grad).sum()

    def clear(self, indices=None, replicas=None):
        to_zero, replicas = self.random.choice([False, True]), replicas or range(self.replicas)
        for index in indices or range(len(self.shares)):
            self.dense.clear(self.shares[index], to_zero, replicas)
            if self.replica in replicas:
                self.optimizers[index].clear_grad(to_zero)

    def drop_one_ranks_batch(self):
        if self.keeps_whole_gradients:
            self.clear(replicas=[self.random.randrange(self.replicas)])

    def finish(self):
        self.reducer.finish()
        self.dense.finish()
        scale = self.scaler.scale(paddle.ones([1])).item() if self.scaler else 1
        for name, grad in self.dense.complete().items():
            self.compare_gradient(name, scale, grad)

    def clip(self):
        if not self.scaler:
            assert self.reducer.clip_grad_norm(20.0) == pytest.approx(
                self.dense.clip(20.0), 1e-4, 1e-4
            )

    def step(self):
        limit = self.random.choice([None, 5.0, 5.0]) if self.dense.finish() < 50 else 5.0
        norm = self.dense.clip(limit or np.inf)
        self.dense.update()
        cleared = self.random.choice(["each at once", "after all", "after all", "never"])
        for index in self.random.sample(range(len(self.shares)), len(self.shares)):
            assert self.reducer.step(self.optimizers[index], max_norm=limit, scaler=self.scaler)
            assert self.reducer.grad_norm == pytest.approx(norm, 1e-4, 1e-4)
            if cleared == "each at once":
                self.clear([index])
        if cleared == "after all" or self.scaler:
            self.clear()
        self.compare_weights()

    def freeze_or_thaw(self):
        self.clear()
        name = self.random.choice(list(self.parameters))
        self.dense.frozen ^= {name}
        self.parameters[name].stop_gradient = name in self.dense.frozen

    def save(self):
        checkpoint.save(self.folder, self.model)
        self.saved = dict(self.dense.weights)

    def roll_back(self):
        if self.saved:
            self.clear()
            checkpoint.load(self.folder, self.model)
            self.dense.weights = dict(self.saved)

    def compare_weights(self):
        for name, parameter in self.parameters.items():
            portion = portion_of(parameter)
            window = portion.window if portion and portion.is_run else None
            self.compare(name, held_values(parameter), self.dense.weights[name], window)

    def compare_gradient(self, name, scale, whole):
        found, portion = gradient_of(self.parameters[name]), portion_of(self.parameters[name])
        window = portion.window if portion and portion.splits_gradient else None
        if window and not portion.is_held:
            assert found is None
        elif 0 not in self.parameters[name].shape:
            self.compare(name, found / scale, whole, window)

    def compare(self, name, found, whole, window):
        mine = shard_of(self.parameters[name]).layout.take(whole, degree(), rank())
        found, error = found.numpy(), 1e-4 * max(np.abs(whole).max(), 1)
        if window:
            mine = mine.ravel()[slice(*window)]
            found = found.ravel()[: mine.size]
        np.testing.assert_allclose(found, mine, rtol=0, atol=error, err_msg=name)


class PlainLoop(Loop):
    """It has no reducer, and makes only Paddle's own calls."""

    def _reducer(self):
        return None

    def finish(self):
        """Nothing completes the gradients before they are used."""

    def clip(self, limit=20.0):
        if not (self.scaler or self.main_grad):  # Paddle's function reads only `grad`
            norm = nn.utils.clip_grad_norm_(self.model.parameters(), limit)
            assert norm.item() == pytest.approx(self.dense.clip(limit), 1e-4, 1e-4)

    def step(self):
        if self.dense.finish() > 50:
            self.clip(5.0)
        self.dense.update()
        for optimizer in self.random.sample(self.optimizers, len(self.optimizers)):
            self.scaler.step(optimizer) if self.scaler else optimizer.step()
        if self.scaler:
            self.scaler.update()
        if self.scaler or self.random.choice([True, True, False]):
            self.clear()
        self.compare_weights()


@pytest.fixture(autouse=True)
def short_wait_for_idle_ranks(monkeypatch):
    monkeypatch.setattr(bucket_group, "_SECONDS_FOR_A_LATE_RANK", 0.05)


EVENTS = {"backward": 8, "step": 4, "finish": 2, "clear": 1, "drop_one_ranks_batch": 1, "clip": 1}
EVENTS |= {"freeze_or_thaw": 1, "save": 1, "roll_back": 1}


def run(kind, seed, folder, is_marked):
    options = MESHES[meshes.WORLD]
    loop = kind(seed, meshes.use(**options[seed % len(options)]), folder, is_marked)
    events = loop.random.choices(list(EVENTS), EVENTS.values(), k=20)
    for event, loop.next_event in itertools.pairwise([*events, "backward", "finish", "step", None]):
        print(event)
        getattr(loop, event)()


@meshes.TWO
@meshes.FOUR
@meshes.NPU
@pytest.mark.parametrize("seed", range(20))
@pytest.mark.exhaustive(where=r"(ranks4|npu)-([5-9]|1\d)$|-1[2-9]$")
def test_any_loop_trains_as_one_dense_process_does(seed, shared_path):
    run(Loop, seed, shared_path, is_marked=seed % 3 > 0)


@meshes.TWO
@meshes.FOUR
@meshes.NPU
@pytest.mark.parametrize("seed", range(100, 112))
@pytest.mark.exhaustive(where=r"(ranks4|npu)-(10[3-9]|11\d)$")
def test_so_does_any_loop_with_no_reducer_and_no_marks(seed, shared_path):
    run(PlainLoop, seed, shared_path, is_marked=False)
