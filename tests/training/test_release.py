"""Deleted models and destroyed groups give back what they took."""

import gc
import weakref
from pathlib import Path
from unittest import mock

import paddle
import psutil
import pytest
from meshes import FOUR, ME, NPU, TWO, scaler, use
from paddle import nn
from support import variables

import vendor_layers as vl
from vendor_layers import mpu, ops
from vendor_layers.errors import CollectiveError
from vendor_layers.mesh.parallel_group import ParallelGroup


@TWO
@NPU
@pytest.mark.parametrize("ending", ["step", "close", "in the middle", "reducer dropped first"])
@pytest.mark.parametrize("tensor_degree", [1, 2])
def test_a_deleted_model_is_freed(tensor_degree, ending):
    use(mp=tensor_degree)
    column = vl.ColumnParallelLinear(4, 6, output_sizes=(4, 2), granularity=2, kv_heads=1)
    model = nn.Sequential(ops.RMSNorm(4, sequence_parallel=True), column)
    reducer, optimizer = (
        mpu.GradientReducer(model),
        paddle.optimizer.AdamW(parameters=column.parameters()),
    )
    model.latest = mpu.checkpoint(model, paddle.ones([2, 4]))
    model.latest.sum().backward()
    if ending == "step":
        reducer.step(optimizer, scaler=scaler())
    elif ending == "close":
        reducer.close()
    elif ending == "reducer dropped first":
        reducer = None
        gc.collect()
    alive = [weakref.ref(thing) for thing in (model, *model.parameters())]
    del model, column, reducer, optimizer
    gc.collect()
    assert [reference() for reference in alive] == [None] * 3


def shared_segments():
    """The inodes of the segments that this process has mapped."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "memfd:vendor_layers" in line}


@FOUR
@pytest.mark.parametrize("backend", ["cpu", "native"])
def test_meshes_in_turn_hold_no_more_sockets_threads_or_segments(backend):
    process, counts = psutil.Process(), []
    of_other_tests = shared_segments()  # a layer that is still alive keeps its group's segment
    with variables(VENDOR_LAYERS_BACKEND=backend):
        for _ in range(3):
            for start in (lambda: mpu.initialize_model_parallel(2, 2), lambda: use(mp=2, sep=2)):
                mpu.destroy_model_parallel()
                start()
                comm = ParallelGroup().comm
                assert comm.all_to_all(paddle.full([2], ME)).sum().item() == sum(comm.group.ranks)
            del comm
            mpu.destroy_model_parallel()
            gc.collect()
            counts.append((process.num_fds(), process.num_threads()))
    assert counts[2] <= counts[1] and counts[2][1] <= counts[1][1]
    assert shared_segments() <= of_other_tests


@TWO
def test_a_group_that_has_failed_is_not_used_again():
    with variables(VENDOR_LAYERS_BACKEND="native"):
        use(mp=2)
        failed = ParallelGroup().comm
        if ME == 0:
            lost = mock.patch.object(failed, "run_all_reduce", side_effect=CollectiveError("lost"))
            with lost, pytest.raises(CollectiveError):
                failed.all_reduce(paddle.ones([1]))
        use(mp=2)
        assert ParallelGroup().group is not failed.group
        assert ParallelGroup().comm.all_reduce(paddle.ones([1])).item() == 2
