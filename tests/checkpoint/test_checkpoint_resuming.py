"""What a run needs besides its tensors: random streams, a loss scaler, and its own data."""

import contextlib
import random
import warnings

import checkpoint_models as models
import numpy as np
import paddle
import pytest
from checkpoint_files import succeeds

from vendor_layers import checkpoint, mpu
from vendor_layers.comm import mailboxes
from vendor_layers.errors import CheckpointError, UsageError

RANK = paddle.distributed.get_rank()


def draws():
    with mpu.get_rng_tracker().fork():
        forked = paddle.rand([3]).tolist()
    return {
        "forked": forked,
        "default": paddle.nn.functional.dropout(paddle.ones([64])).tolist(),
        "python": random.gauss(0, 1),
        "numpy": np.random.normal(),
    }


def seed(number, **options):
    mpu.model_parallel_manual_seed(number, **options)
    random.seed(number)
    np.random.seed(number)


@pytest.mark.ranks(2)
@pytest.mark.ranks(4, tensor=2)
@pytest.mark.ranks(2, emulate="npu")
def test_every_stream_goes_on_where_it_was_if_asked(shared_path):
    model = models.fill(models.MLP())
    seed(1, per_data_rank=True)
    draws()
    checkpoint.save(shared_path, model, extra={"rank": RANK, "big": 2**100, "at": np.int64(3)})
    following = draws()
    seed(2)
    fresh = draws()
    seed(2)
    assert checkpoint.load(shared_path, model) == {"rank": RANK, "big": 2**100, "at": 3}
    assert draws() == fresh
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        checkpoint.load(shared_path, model, restore_random=True)
    assert draws() == following


@contextlib.contextmanager
def at_tensor_degree(degree):
    before = mpu.get_tensor_model_parallel_world_size()
    mpu.destroy_model_parallel()
    mpu.initialize_model_parallel(degree)
    try:
        yield
    finally:
        mpu.destroy_model_parallel()
        mpu.initialize_model_parallel(before)


def start():
    seed(1, per_data_rank=True)
    return models.build("mlp")


def test_an_optimizer_brings_the_streams_with_it(tmp_path):
    run, first = start(), draws()
    checkpoint.save(tmp_path, *run)
    second = draws()
    checkpoint.load(tmp_path, *start())
    assert draws() == second
    checkpoint.load(tmp_path, *start(), restore_random=False)
    assert draws() == first


@pytest.mark.ranks(2)
@pytest.mark.ranks(4, tensor=2)
@pytest.mark.parametrize(("saved", "loaded"), [(2, 1), (1, 2)])
def test_another_mesh_draws_nothing_again_and_keeps_its_ranks_apart(shared_path, saved, loaded):
    def everyones():
        found = mailboxes.exchange(paddle.distributed.get_group(), "a test", draws())
        return {name: [str(own[name]) for own in found] for name in found[0]}

    with at_tensor_degree(saved):
        run, earlier = start(), [everyones()]
        checkpoint.save(shared_path / "a", *run)
        earlier.append(following := everyones())
        checkpoint.save(shared_path / "b", *run)
    with at_tensor_degree(loaded), warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        start()
        earlier.append(fresh := everyones())
        resumed = []
        for name in "aab":
            checkpoint.load(shared_path / name, *start())
            resumed.append(everyones())
    found, again, later = resumed
    assert found == again
    for name in ("python", "numpy"):
        assert found[name] == following[name]
    for name in ("default", "forked"):
        assert list(map(found[name].index, found[name])) == list(
            map(fresh[name].index, fresh[name])
        )
        for other in (earlier[0], fresh, later):
            assert set(found[name]).isdisjoint(other[name])


@pytest.mark.ranks(2)
def test_data_ranks_that_drew_alike_part_once_they_are_seeded_apart(shared_path):
    with at_tensor_degree(1):
        run = start()
        paddle.seed(1)
        checkpoint.save(shared_path, *run)
        checkpoint.load(shared_path, *start())
        masks = mailboxes.exchange(paddle.distributed.get_group(), "a test", draws()["default"])
    assert masks[0] != masks[1]


@pytest.mark.ranks(2)
def test_an_extra_of_each_ranks_own_resumes_only_on_its_mesh(shared_path):
    checkpoint.save(shared_path, *start(), extra=RANK)
    with at_tensor_degree(1), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        model, optimizer = start()
        with pytest.raises(CheckpointError, match=r"extra in .* tensor axis.*first_copy"):
            checkpoint.load(shared_path, model, optimizer)
        assert checkpoint.load(shared_path, model, optimizer, first_copy=True) == 0
        assert checkpoint.load(shared_path, model, restore_random=True) == 0
    text = " ".join(str(warning.message) for warning in said)
    assert RANK or ("extra differed" in text and "rng stream: tensor 2 is now 1" in text)


@pytest.mark.ranks(2, emulate="npu")
def test_a_scaler_goes_on_counting(shared_path):
    def steps(scaler, factors):
        for factor in factors:
            with paddle.amp.auto_cast():  # without which Paddle turns the scaler off
                loss = model(ids, ids)
            scaler.scale(loss * factor).backward()
            reducer.step(optimizer, scaler=scaler)
            optimizer.clear_grad()
        return scaler.scale(paddle.ones([1])).item()

    (model, optimizer), ids = models.build("mlp"), paddle.ones([2, 8])
    reducer = mpu.GradientReducer(model)
    scaler = paddle.amp.GradScaler(True, 64, incr_every_n_steps=3, decr_every_n_nan_or_inf=1)
    assert steps(scaler, [float("inf"), 1, 1]) == 32
    checkpoint.save(shared_path, model, optimizer, scaler=scaler)
    checkpoint.load(shared_path, model, optimizer, scaler=(scaler := paddle.amp.GradScaler()))
    assert steps(scaler, []) == 32
    assert steps(scaler, [1]) == 64
    checkpoint.save(shared_path, model)
    with pytest.raises(CheckpointError, match="no loss scaler's state"):
        checkpoint.load(shared_path, model, scaler=scaler)


@pytest.mark.parametrize("growth", [1, 3])
@pytest.mark.parametrize("stop", [0, 1, 2, 7, 8, 9])
def test_a_schedule_goes_on_in_its_cycle(tmp_path, growth, stop):
    def build():
        rate = paddle.optimizer.lr.CosineAnnealingWarmRestarts(0.01, 2, growth)
        return rate, paddle.optimizer.SGD(rate, model.parameters())

    def rates(rate, steps):
        return [(rate(), rate.step()) for _ in range(steps)]

    model = models.MLP()
    (unbroken, optimizer), (resumed, other) = build(), build()
    rates(unbroken, stop)
    checkpoint.save(tmp_path, model, optimizer)
    checkpoint.load(tmp_path, model, other)
    assert rates(resumed, 30) == rates(unbroken, 30)


def test_resharding_keeps_extra_and_the_streams(tmp_path):
    model = models.MLP()
    checkpoint.save(tmp_path / "a", model, extra=["步", 1.5])
    following = np.random.normal()
    succeeds("reshard", tmp_path / "a", tmp_path / "b", "--degree", 3)
    assert checkpoint.load(tmp_path / "b", model, restore_random=True) == ["步", 1.5]
    assert np.random.normal() == following


def test_extra_that_would_not_come_back_is_refused(tmp_path):
    (circle := []).append(circle)
    for extra, cause in ({1: 2}, "key 1"), ([np.ones(2)], "a ndarray"), (circle, "nesting"):
        with pytest.raises(UsageError, match=cause):
            checkpoint.save(tmp_path / "a", models.MLP(), extra=extra)
    assert not checkpoint.exists(tmp_path / "a")


def test_a_damaged_rank_file_changes_nothing(tmp_path):
    checkpoint.save(tmp_path, models.MLP(), extra={"step": 17})
    (path,) = tmp_path.glob("*/rank00000.json")
    path.write_text(path.read_text().replace('"step": 17', '"step": 18'))
    before = models.snapshot(model := models.MLP())
    with pytest.raises(CheckpointError, match=path.name):
        checkpoint.load(tmp_path, model)
    models.assert_same_bits(models.snapshot(model), before)
