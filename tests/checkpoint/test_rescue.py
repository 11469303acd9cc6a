"""The survivors of a death write, byte for byte, what `save` would have written at that step."""

import re
import signal
import time
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

import meshes
import numpy as np
import paddle
import pytest
import ranks
import tiny_llama
from hypothesis import given
from hypothesis import strategies as st
from meshes import FOUR, ME, NPU, THREE, TWO
from paddle.distributed import fleet, sharding
from rescued_runs import Run, contents

from vendor_layers import checkpoint, models, mpu
from vendor_layers.checkpoint.live.coordinator import Coordinator
from vendor_layers.checkpoint.rescuing import guard, stand_ins, writing
from vendor_layers.checkpoint.rescuing.deposits import Deposit, Holding, keepers
from vendor_layers.errors import CheckpointError, CollectiveError, UsageError
from vendor_layers.launch import launch
from vendor_layers.paddle_internals import queues

SAVED = "The last finished step is now saved"


class Death(BaseException):
    """Stands for a kill, so that these ranks can go on to the next test."""


def die():
    raise Death


def eof():
    raise EOFError("no more data")


@pytest.fixture(autouse=True)
def no_exit_under_load(monkeypatch):
    monkeypatch.setattr(guard, "_UNWINDING_SECONDS", 60)


@contextmanager
def failing(rescue):
    """A rank that meets `Death` only drops its connections. Gives what each rank was told."""
    told = []
    with pytest.raises((Death, CollectiveError, EOFError, SystemExit)) as caught, ExitStack() as up:
        up.enter_context(rescue)
        try:
            yield told
        except Death:
            up.pop_all()
            rescue._undo.close()
            raise
    told += Coordinator().together("the test", lambda: repr(caught.value))


def wait_for_update(rescue):
    """In place of a collective with the victim, whose process is still there."""
    with rescue.updating():
        pass


def after(steps, folder):
    run = Run()
    for _ in range(steps):
        run.step(nullcontext)
    run.save(folder)
    return contents(folder)


@THREE
def test_a_death_in_forward_and_another_during_the_rescue(shared_path, monkeypatch):
    meshes.use_mesh()
    expected = after(2, shared_path / "expected")
    run = Run(lambda *now: now == ("forward", 3) and (wait_for_update(rescue) if ME < 2 else die()))
    rescue = run.rescue(shared_path / "run")

    def write_and_die(self, *arguments):
        write(self, *arguments)
        rescue._peers.close()
        raise SystemExit

    if ME == 0:  # which leads the first attempt
        write = writing.Writing._write
        monkeypatch.setattr(writing.Writing, "_write", write_and_die)
        monkeypatch.setattr("threading.excepthook", lambda _: None)
    with failing(rescue) as told:
        for _ in range(3):
            run.step(rescue.updating)
    assert f"Lost rank 0 and rank 2. {SAVED}" in told[1]
    assert contents(shared_path / "run") == expected


@THREE
def test_a_survivor_that_is_a_step_behind_catches_up(shared_path, monkeypatch):
    meshes.use_mesh()
    expected, run = after(3, shared_path / "expected"), Run()
    rescue, heard = run.rescue(shared_path / "run"), []

    def tell_only_rank_1(turn, *_):
        rescue._peers.set_count([1], "barrier/0", turn)
        while not (shared_path / "passed").exists():
            time.sleep(0.01)
        die()

    def note(*arguments):
        heard.append(barrier(*arguments))
        return heard[-1]

    with failing(rescue) as told:
        for _ in range(2):
            run.step(rescue.updating)
        barrier = rescue._peers.barrier
        monkeypatch.setattr(rescue._peers, "barrier", note if ME else tell_only_rank_1)
        run.step(rescue.updating)
        (shared_path / "passed").touch()
        wait_for_update(rescue)
    assert heard[:1] == [[], [True], [False]][ME]
    assert all(f"Lost rank 0. {SAVED}" in text for text in told[1:])
    assert contents(shared_path / "run") == expected


def spoil(how, run, rescue):
    weight = run.model.last.weight
    if how == "has been changed":
        weight.set_value(weight * 2)
    if how == "holds NaN":
        with rescue.updating():
            paddle.optimizer.SGD(parameters=[weight]).step()
            weight.set_value(weight * np.nan)
    if how == "is half applied":
        run.at = lambda moment, _: moment == "update" and (die if ME else eof)()
        run.step(rescue.updating)


@TWO
@pytest.mark.parametrize(
    "why", ["is half applied", "has been changed", "holds NaN", "holds rank 1's last.bias"]
)
def test_what_is_not_a_finished_step_is_not_saved(shared_path, capfd, why):
    meshes.use_mesh()
    earlier, run = after(1, shared_path / "run"), Run()
    if "rank 1" in why:
        run.reducer.close()
        run.model.last.bias.no_sync = True
        run.reducer = mpu.GradientReducer(run.model)
    with failing(rescue := run.rescue(shared_path / "run")):
        run.step(rescue.updating)
        spoil(why, run, rescue)
        die() if ME else wait_for_update(rescue)
    said = capfd.readouterr().err
    assert ME or re.search(f"Lost rank 1. Nothing.*{why}.* is whole", said), said
    assert contents(shared_path / "run") == earlier


@TWO
def test_an_error_on_all_ranks_or_after_a_save_leaves_the_checkpoint(shared_path):
    meshes.use_mesh()
    earlier, run = after(1, shared_path / "run"), Run()
    with failing(rescue := run.rescue(shared_path / "run")) as told:
        for _ in range(2):
            run.step(rescue.updating)
        eof()
    assert told == ["EOFError('no more data')"] * 2
    assert contents(shared_path / "run") == earlier
    with failing(rescue := run.rescue(shared_path / "run")) as told:
        run.step(rescue.updating)
        run.position = -1  # which only this save knows
        run.save(shared_path / "run", wait=False)
        eof() if ME else wait_for_update(rescue)
    assert "On rank 1: EOFError: no more data. The last finished step is saved" in told[0]
    assert checkpoint.load(shared_path / "run", run.model) == [3, -1]


@TWO
def test_sigterm_saves_and_ends_the_ranks(shared_path):
    meshes.use_mesh()
    expected, run = after(2, shared_path / "expected"), Run()
    handler = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with failing(rescue := run.rescue(shared_path / "run")) as told:
        run.at = lambda *now: ME and now == ("update", 2) and signal.raise_signal(signal.SIGTERM)
        for _ in range(2):
            run.step(rescue.updating)
        assert rescue._progress.alarm.wait(60)
        wait_for_update(rescue)
    assert signal.signal(signal.SIGTERM, handler) == signal.SIG_DFL
    assert told == ["SystemExit(143)"] * 2
    assert contents(shared_path / "run") == expected


@TWO
def test_a_host_that_falls_silent_counts_as_dead(shared_path, monkeypatch):
    meshes.use_mesh()
    monkeypatch.setattr(writing, "_ROLL_CALL_SECONDS", 0.2)
    expected, run = after(1, shared_path / "expected"), Run()
    with failing(rescue := run.rescue(shared_path / "run")) as told:
        run.step(rescue.updating)
        if ME == 0:  # its connections stay open
            rescue._has_ended.set()
        Coordinator().together("the test", lambda: time.sleep(0 if ME else 0.2))
        while ME == 0:
            die() if checkpoint.exists(shared_path / "run") else time.sleep(0.05)
        rescue._timeout = 0.3
        assert rescue._progress.alarm.wait(60)
        rescue._timeout = 60
        wait_for_update(rescue)
    assert f"Lost rank 0. {SAVED}" in told[1]
    assert contents(shared_path / "run") == expected


@NPU
def test_the_weights_are_read_past_a_queue_that_is_stuck(shared_path, monkeypatch):
    meshes.use_mesh()
    expected, run = after(2, shared_path / "expected"), Run()
    found, is_moving = [], queues._is_moving
    monkeypatch.setattr(queues, "_is_moving", lambda: found.append(is_moving()) or found[-1])

    def collective():
        paddle.distributed.all_reduce(paddle.ones([2]), sync_op=False).wait()

    collective()
    with pytest.raises((CollectiveError, EOFError)), run.rescue(shared_path / "run") as rescue:
        for _ in range(2):
            run.step(rescue.updating)
        if ME == 0:
            (shared_path / "entered").touch()
            collective()
            wait_for_update(rescue)
        while not (shared_path / "entered").exists():
            time.sleep(0.01)
        eof()
    if ME:
        collective()  # only now, so rank 0 was inside it while it wrote
    assert found == [bool(ME)]
    assert contents(shared_path / "run") == expected


CONFIG = tiny_llama.config(13, 10, 7, 2, 6, 2, head_dim=4, num_experts=4, residual_dropout=0.1)


@FOUR
@pytest.mark.exhaustive(where="^(?!.*(sharding2-p_g_os|pipeline4))")
@pytest.mark.parametrize(
    ("mesh", "how", "lacking"),
    [
        ({"tensor": 2}, "dies", None),
        ({"pipeline": 2}, "dies", None),
        ({"expert": 2}, "dies", None),
        ({"context": 2, "tensor": 2}, "dies", None),
        ({"sharding": 2}, "fleet", None),
        ({"sharding": 2}, "os_g", None),
        ({"sharding": 2}, "p_g_os", None),
        ({"pipeline": 2, "tensor": 2}, "raises", None),  # so it still has its shards
        ({"pipeline": 4}, "dies", "model.layers."),
        ({"expert": 4}, "dies", "model.layers.0.mlp.experts"),
        ({"sharding": 4}, "os_g", "state for"),
        ({"sharding": 4}, "p_g_os", "model."),
    ],
    ids=lambda value: meshes.named(value) if isinstance(value, dict) else None,
)
def test_a_mesh_is_rescued_if_the_survivors_hold_every_shard(shared_path, mesh, how, lacking):
    meshes.use_mesh(**mesh)
    model, end = models.CausalLM(CONFIG), eof if how == "raises" else die
    optimizer = paddle.optimizer.AdamW(0.1, parameters=model.parameters())
    if how == "fleet":
        optimizer = fleet.distributed_optimizer(optimizer)
    elif "sharding" in mesh:
        _, optimizer, _ = sharding.group_sharded_parallel(model, optimizer, how, segment_size=0)
    reducer, ids = mpu.GradientReducer(model), paddle.arange(12).reshape([2, 6])
    with failing(rescue := checkpoint.rescue(shared_path / "run", model, optimizer)) as told:
        model.forward_backward([(ids, (ids + mpu.get_data_parallel_rank()) % 13)])
        with rescue.updating({"rank": ME}):
            reducer.step(optimizer)
        checkpoint.save(shared_path / "expected", model, optimizer, extra={"rank": ME})
        optimizer.clear_grad()
        model.forward_backward([(ids, ids)])
        reducer.finish()
        end() if ME == 1 else wait_for_update(rescue)
    if lacking:
        assert f"no survivor holds rank 1's {lacking}" in told[0]
        assert not checkpoint.exists(shared_path / "run")
    else:
        assert SAVED in told[0]
        assert contents(shared_path / "run") == contents(shared_path / "expected")


def test_killed_ranks_are_rescued_within_the_launchers_grace(tmp_path):
    for victim, moment, step in [(0, "update", 3), (1, "save", 5)]:
        command = [Path(__file__).with_name("rescued_job.py"), tmp_path, victim, moment, step]
        options = {"grace": 0, "signal_grace": 200, "timeout": 300}
        outcome = launch(command, 2, variables=ranks.variables(), **options)
        assert outcome.status == 128 + signal.SIGKILL, outcome.failure
        assert f"Lost rank {victim}. {SAVED}" in outcome.stderr[1 - victim]
        assert contents(tmp_path / "run") == contents(tmp_path / "expected")


def test_a_loop_that_could_not_be_rescued_is_refused_at_once(tmp_path):
    run = Run()
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match="Cannot save to"), run.rescue(tmp_path / "file/run"):
        pass
    with pytest.raises(UsageError, match="the whole loop inside"):
        run.step(run.rescue(tmp_path / "run").updating)
    mistakes = {
        "optimizer has stepped outside": run.optimizer.step,
        "scheduler changes between": run.schedule.step,
        "last.bias changes between": lambda: run.model.last.bias.copy_(paddle.ones([1]), True),
        "running already": run.rescue(tmp_path / "other").__enter__,
    }
    for message, mistake in mistakes.items():
        with pytest.raises(UsageError, match=message), run.rescue(tmp_path / "run") as rescue:
            for _ in range(3):
                run.step(rescue.updating)
                mistake()
    with run.rescue(tmp_path / "run") as rescue:
        for _ in range(3):
            run.step(rescue.updating)
            run.step(rescue.updating)
            run.schedule.step()  # as at the end of an epoch
    assert not list((tmp_path / "run").iterdir())


def test_what_the_update_did_to_a_dead_ranks_values_follows_from_the_survivors():
    def deposit(before, changes=None):
        return Deposit(1, {}, [], dict(zip("abc", before, strict=True)), changes)

    witnesses = [deposit("xpm", {"a": "y"}), deposit("xqn", {"a": "y"})]
    assert stand_ins.final_values(2, deposit("xro"), witnesses) == deposit("yro").before
    assert stand_ins.final_values(2, deposit("wro", {}), witnesses) == deposit("wro").before
    for dead, others in [("wro", witnesses), ("xro", [*witnesses, deposit("xro", {})])]:
        with pytest.raises(CheckpointError, match="changes a differently"):
            stand_ins.final_values(2, deposit(dead), others)


def test_several_survivors_may_each_have_a_part_of_what_is_lost():
    values = {"extra": '{"extra": 0}', stand_ins.OPTIMIZER: "null", stand_ins.SCALER: "null"}

    def rank(**shards):
        held = [Holding("model", name, 0, (n, 0, 1), "", True) for name, n in shards.items()]
        lines = [["model", [h.name], "float32", [], h.run, 0] for h in held]
        return Deposit(1, {"pipeline": 0}, held, values, {}), {"tensors": lines, "shared": {}}

    deposits, reports = zip(rank(a=0, b=0), rank(a=0, b=1), rank(a=1, b=0), strict=True)
    lost = stand_ins.parts_of(deposits, {1: reports[1], 2: reports[2]})[0]
    assert lost.sources == {("model", "a"): 1, ("model", "b"): 2}
    assert lost.report["tensors"] == reports[0]["tensors"]
    with pytest.raises(CheckpointError, match="no survivor has the random state of rank 0"):
        stand_ins.parts_of([None, *deposits[1:]], {1: reports[1], 2: reports[2]})


@given(st.lists(st.sampled_from("abc"), min_size=2, max_size=24))
def test_a_deposit_outlives_its_host_and_any_two_other_ranks(hosts):
    for rank, host in enumerate(hosts):
        found = keepers(rank, hosts)
        assert min(len(hosts), 4) <= len(found) <= 5
        assert len(set(hosts)) == 1 or any(hosts[keeper] != host for keeper in found)
