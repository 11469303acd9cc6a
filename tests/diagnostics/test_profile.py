"""`profile`. Sleeps stand for work, so only lower bounds are asserted."""

import json
import subprocess
import sys
import time
from unittest import mock

import paddle
import pytest
from paddle import nn
from support import from_all, rank, variables

import vendor_layers as vl
from vendor_layers import mpu
from vendor_layers.comm import Communicator
from vendor_layers.errors import UsageError
from vendor_layers.tensors import Mapping, view

PAUSE = 0.1


class Slow(nn.Layer):
    """On rank 1 alone: in forward for one pause, and in backward for two."""

    def forward(self, x):
        def after(pauses):
            return lambda x: (time.sleep(pauses * PAUSE * (rank() == 1)), view(x))[1]

        return Mapping(after(1), after(2))(x)


def profiled_step(trace=None):
    column = vl.ColumnParallelLinear(4, 6, gather_output=False)
    row = vl.RowParallelLinear(6, 4, input_is_parallel=True)
    model = nn.Sequential(("column", column), ("</script>", Slow()), ("row", row))
    reducer, x = mpu.GradientReducer(model), paddle.ones([2, 4])
    x.stop_gradient = False
    with vl.profile():  # it makes its patches, and the ranks leave it together
        pass
    with vl.profile(trace) as result:
        model(x).sum().backward()
        reducer.step(paddle.optimizer.SGD(0.1, model.parameters()))
    return result


@pytest.mark.ranks(3)
@pytest.mark.ranks(2, emulate="npu")
@variables(VENDOR_LAYERS_STRICT="1")
def test_it_finds_the_slow_layer_and_the_rank_that_the_others_wait_for(shared_path):
    result = profiled_step(trace := shared_path / "trace.json")
    data = result.to_dict()
    assert data["slowest"] == 1 and "wait longest for rank 1" in str(result)
    waiter, slow = (entry["layers"] for entry in data["ranks"][:2])
    assert slow["Sequential.</script>"]["compute"] >= 3 * PAUSE
    assert (
        waiter["Sequential.row"]["waiting"] >= PAUSE / 2
        and waiter["Sequential.row"]["transfer"] > 0
    )
    assert waiter["Sequential.column"]["waiting"] >= PAUSE and "(reducer.step)" in waiter
    for entry, timeline in zip(data["ranks"], result.ranks.values(), strict=True):
        total = entry["compute"] + entry["transfer"] + entry["waiting"]
        assert total == pytest.approx((timeline["end"] - timeline["start"]) / 1e9)
    from_all(None)
    events = [e for e in json.loads(trace.read_text())["traceEvents"] if e["ph"] == "X"]
    assert {"Sequential.</script>", "waiting for rank 1", "all_reduce"} <= {
        e["name"] for e in events
    }
    for a in events:  # Perfetto drops a slice that overlaps another without lying inside it
        inside = [
            b for b in events if b["pid"] == a["pid"] and a["ts"] < b["ts"] < a["ts"] + a["dur"]
        ]
        assert all(b["ts"] + b["dur"] <= a["ts"] + a["dur"] for b in inside)


def test_its_patches_are_made_once_are_listed_and_do_nothing_outside_it():
    def functions():
        return nn.Layer.__call__, Communicator.all_reduce, paddle.base.core.eager.run_backward

    with pytest.raises(ZeroDivisionError), vl.profile() as result:
        patched = functions()
        raise ZeroDivisionError
    assert profiled_step().to_dict()["slowest"] is None and functions() == patched
    patches = vl.explain().to_dict()["patches"]  # an earlier record() has left one of its own
    targets = [patch["target"] for patch in patches if "alignment" not in patch["patch_import"]]
    assert targets.count("paddle.nn.layer.layers.Layer.__call__") == 1
    with mock.patch("time.time_ns", side_effect=AssertionError):
        nn.Linear(2, 2)(paddle.ones([1, 2])).sum().backward()
    with pytest.raises(UsageError, match="ready after its block"):
        result.to_dict()
    with pytest.raises(UsageError, match="cannot be written"), vl.profile("/no/such/folder/trace"):
        pass


def test_a_layer_may_take_any_keyword():
    class Taker(nn.Layer):
        def forward(self, **given):
            return given

    given = {"layer": {1: 0, "a": 0}, "kind": 1, "owner": 2, "function": 3, "original": 4}
    with vl.profile():
        assert Taker()(**given) == given


def test_the_command(tmp_path):
    (tmp_path / "job.py").write_text(
        "import sys, paddle, vendor_layers as vl\n"
        "vl.mpu.initialize_model_parallel(2)\n"
        "vl.RowParallelLinear(4, 4)(paddle.ones([1, 4]))\n"
        "sys.exit(0)\n"
    )
    command = [sys.executable, "-m", "vendor_layers", "run", "--ranks=2", "--profile", "job.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "The others wait longest for rank" in done.stderr, done.stderr
    events = json.loads((tmp_path / "vendor-layers-trace.json").read_text())["traceEvents"]
    assert len({event["pid"] for event in events if event["name"] == "RowParallelLinear"}) == 2
