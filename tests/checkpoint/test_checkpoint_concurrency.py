"""Saves beside training, beside readers, and beside a rank that dies."""

import errno
import gc
import subprocess
import sys
import threading
import tracemalloc
from subprocess import PIPE

import checkpoint_models as models
import paddle
import pytest
import ranks
from checkpoint_files import succeeds

from vendor_layers import checkpoint
from vendor_layers.checkpoint.formats import transaction
from vendor_layers.checkpoint.formats.reader import Reader
from vendor_layers.checkpoint.formats.safetensors import Writer
from vendor_layers.errors import CheckpointError
from vendor_layers.launch import launch

RANK = paddle.distributed.get_rank()


def before_each(monkeypatch, owner, name, action):
    original = getattr(owner, name)

    def wrapper(*arguments):
        action()
        return original(*arguments)

    monkeypatch.setattr(owner, name, wrapper)


def full_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.ranks(2)
@pytest.mark.ranks(2, emulate="npu")
def test_a_background_save_holds_the_state_of_its_call(shared_path, monkeypatch):
    model, optimizer = models.build("llama")
    models.train(model, optimizer, range(1))
    then, extra, may_write = models.snapshot(model, optimizer), [1], threading.Event()
    before_each(monkeypatch, Writer, "write", lambda: may_write.wait(60))
    pending = checkpoint.save(shared_path, model, optimizer, extra=extra, wait=False)
    extra.append(2)
    models.train(model, optimizer, range(1, 3))
    assert not pending.done()
    may_write.set()
    assert checkpoint.load(shared_path, model, optimizer) == [1]
    assert pending.done()
    models.assert_same_bits(models.snapshot(model, optimizer), then)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("asks", [True, False])
def test_a_background_failure_is_raised_once_on_every_rank(shared_path, monkeypatch, asks):
    checkpoint.save(shared_path, model := models.fill(models.MLP()), extra="old")
    if RANK:
        before_each(monkeypatch, Writer, "write", full_disk)
    pending = checkpoint.save(shared_path, model, extra="new", wait=False)
    with pytest.raises(CheckpointError, match="No space left"):
        pending.wait() if asks else checkpoint.save(shared_path, model)
    assert checkpoint.load(shared_path, model) == "old"


ENDINGS = """
import os, signal, sys, time
import paddle
import vendor_layers as vl
from vendor_layers.checkpoint.formats.safetensors import Writer

vl.mpu.initialize_model_parallel(2)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
model, write = vl.ColumnParallelLinear(4, 4), Writer.write

def slowly(*arguments):
    time.sleep(1)
    if sys.argv[2] == "dies" and paddle.distributed.get_rank():
        if not os.fork():  # a worker, which holds this rank's sockets open
            time.sleep(60)
        os.kill(os.getpid(), signal.SIGKILL)
    return write(*arguments)

Writer.write = slowly
vl.checkpoint.save(sys.argv[1], model, wait=False)
"""


def test_a_script_ends_only_when_its_save_has_or_a_rank_is_lost(tmp_path):
    (script := tmp_path / "job.py").write_text(ENDINGS)
    ranks.run(script, 2, tmp_path / "saved", "lives")
    outcome = launch([script, tmp_path / "saved", "dies"], 2, timeout=120)
    assert "rank 1 failed first, with SIGKILL" in outcome.failure
    assert "Then rank 0 ended with status 1" in outcome.failure
    assert "Lost rank 1" in outcome.stderr[0]
    succeeds("inspect", tmp_path / "saved")


def test_a_background_save_is_not_moved_by_chdir(tmp_path, monkeypatch):
    may_write = threading.Event()
    before_each(monkeypatch, Writer, "write", lambda: may_write.wait(60))
    monkeypatch.chdir(tmp_path)
    pending = checkpoint.save("run", models.MLP(), wait=False)
    monkeypatch.chdir(tmp_path.parent)
    may_write.set()
    pending.wait()
    succeeds("inspect", tmp_path / "run")


def test_a_worker_that_outlives_a_killed_writer_does_not_keep_its_lock(tmp_path):
    code = f"""
import os, pathlib, sys
from vendor_layers.checkpoint.formats import transaction
with transaction.locked(pathlib.Path({str(tmp_path)!r})):
    if not os.fork():
        print("forked", flush=True)
        sys.stdin.read()
    os._exit(0)
"""
    with subprocess.Popen([sys.executable, "-c", code], stdin=PIPE, stdout=PIPE) as writer:
        assert (writer.stdout.readline(), writer.wait(60)) == (b"forked\n", 0)
        checkpoint.save(tmp_path, models.MLP())


@pytest.mark.parametrize("can_lock", [True, False])
@pytest.mark.parametrize("reader", ["load", "inspect", "reshard"])
def test_a_reader_gets_a_whole_checkpoint_while_it_is_replaced(
    tmp_path, monkeypatch, reader, can_lock
):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    latest, versions = tmp_path / "latest", [models.fill(models.MLP(), seed) for seed in (0, 1)]
    checkpoint.save(latest, versions[0], extra=0)
    writes = [lambda: checkpoint.save(latest, versions[1], extra=1)]
    before_each(monkeypatch, Reader, "check_file", lambda: writes and writes.pop()())
    if not can_lock:
        monkeypatch.setattr(transaction.fcntl, "flock", no_locks)
    source, model = latest, models.MLP()
    if reader == "inspect":
        succeeds("inspect", latest)
    elif reader == "reshard":
        succeeds("reshard", latest, source := tmp_path / "copy", "--degree", 2)
    version = checkpoint.load(source, model)
    assert not writes
    models.assert_same_bits(models.snapshot(model), models.snapshot(versions[version]))
    checkpoint.save(latest, model)
    assert len(list(latest.glob("shards-*"))) == 1


@pytest.mark.ranks(2)
def test_saves_leave_nothing_behind_in_the_process(shared_path):
    def held_after(saves):
        for index in range(saves):
            checkpoint.save(shared_path, model, optimizer, extra="x" * 10**5, wait=index % 2 == 1)
        gc.collect()
        return tracemalloc.get_traced_memory()[0], threading.active_count()

    model, optimizer = models.build("mlp")
    tracemalloc.start()
    try:
        (early, threads), (late, threads_later) = held_after(4), held_after(10)
    finally:
        tracemalloc.stop()
    assert late - early < 50_000
    assert threads_later <= threads
