"""No vendor's library is handed a dtype that it lacks, and every dtype arrives exactly."""

from unittest import mock

import numpy as np
import paddle
import pytest
from support import degree, rank

from vendor_layers.comm import Communicator
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.paddle_internals.groups import Library
from vendor_layers.tensors import dtype_name
from vendor_layers.testing.emulator import tables
from vendor_layers.testing.kit.arrays import exact, stored

pytestmark = pytest.mark.ranks(3, emulate="npu")
TABLES = {"npu": "npu", "xpu": "p800", "mlu": "mlu", "sdaa": "sdaa", "gcu": "gcu"}
CALLS = "all_reduce", "all_gather", "broadcast", "reduce_scatter", "all_to_all", "send", "receive"


def terms(dtype):
    """Each rank's. They use the high bits of their dtype, and their sums are exact."""
    small = np.random.default_rng(0).integers(-20, 20, (degree(), degree(), 2))
    large = {"float64": 1 + 2.0**-40, "int64": 2**53 + 1, "int16": 257, "bfloat16": 2.0**90}
    return exact(stored(small > 0 if dtype == "bool" else small * large.get(dtype, 1), dtype))


@pytest.mark.parametrize("device", TABLES)
def test_every_collective_in_every_dtype(device, monkeypatch):
    seen = set()
    for name in (*CALLS, *(f"start_{call}" for call in CALLS if call != "broadcast")):
        original = getattr(Library, name)

        def watched(self, x, *rest, name=name, original=original, **options):
            seen.add((name.removeprefix("start_"), dtype_name(x.dtype)))
            return original(self, x, *rest, **options)

        monkeypatch.setattr(Library, name, watched)
    with mock.patch("paddle.get_device", return_value=f"{device}:{rank()}"):
        comm = Communicator(ParallelGroup().group)
    ahead, behind = (rank() + 1) % 3, (rank() - 1) % 3
    # An MLU takes int16 as it is, which the NPU that plays it here does not.
    for dtype in ["bool", "int8", "int64", "bfloat16", "float64"] + ["int16"] * (device != "mlu"):
        each = terms(dtype)
        x, total = (
            paddle.to_tensor(stored(each[rank()], dtype)),
            np.add.reduce(each, dtype=each.dtype),
        )
        results = [
            (comm.all_reduce(x), total),
            (comm.all_reduce(x, "max"), each.max(0)),
            (comm.all_reduce(paddle.to_tensor(stored(each[rank(), 0, 0], dtype))), total[0, 0]),
            (comm.start_all_reduce(x.clone())(), total),
            (comm.reduce_scatter(x), total[rank()][None]),
            (comm.start_reduce_scatter(x)(), total[rank()][None]),
            (comm.all_gather(x), np.concatenate(each)),
            (comm.broadcast(x, 1), each[1]),
            (comm.all_to_all(x), each[:, rank()]),
            (comm.start_all_gather(x)(), np.concatenate(each)),
            (comm.start_all_to_all(x)(), each[:, rank()]),
            (comm.start_transfers([(x, ahead)], [(x.shape, dtype, behind)])()[0], each[behind]),
        ]
        if rank() == 0:
            comm.send(x, 2)
        elif rank() == 2:
            results.append((comm.receive(x.shape, x.dtype, 0), each[0]))
        for found, wanted in results:
            assert dtype_name(found.dtype) == dtype
            assert found.numpy().tobytes() == stored(wanted, dtype).tobytes()
    assert {dtype for _, dtype in seen} <= {
        *tables.shipped(TABLES[device])["collectives"]["dtypes"]
    }
    assert (("all_reduce", "int64") in seen) == (device != "gcu")  # which would narrow it


def test_a_relay_is_the_first_traffic_of_a_group_without_a_name(monkeypatch):
    """As BKCL's groups are. Its first send waits for all the ranks."""
    monkeypatch.delattr(type(ParallelGroup().group.process_group), "get_comm_name")
    comm = Communicator(paddle.distributed.new_group([0, 1, 2]))
    x = comm.receive([2], "float32", rank() - 1) if rank() else paddle.ones([2])
    if rank() < 2:
        comm.send(x, rank() + 1)
    assert x.tolist() == [1, 1]
