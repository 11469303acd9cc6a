"""Collectives on one host: mismatched calls, a small allowance of memory, and a fixed order."""

import errno
import os
import random
import time
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import pytest
from support import close, degree, draw, on_both_cpu_backends, rank, tensor, variables

import vendor_layers as vl
from vendor_layers.errors import BackendError, CollectiveError, FallbackError, FallbackWarning
from vendor_layers.mesh.parallel_group import ParallelGroup

pytestmark = pytest.mark.ranks(2, 3)


def assert_sums(count):
    terms = [draw(count, seed=r) for r in range(degree())]
    close(ParallelGroup().comm.all_reduce(tensor(terms[rank()])), sum(terms))


@on_both_cpu_backends
def test_mismatched_calls_raise_everywhere_and_show_each_side():
    comm, odd = ParallelGroup().comm, rank() == 1
    calls = [
        (lambda: comm.all_gather(paddle.ones([4, 3] if odd else [3, 4])), r"\[3, 4\].*\[4, 3\]"),
        (
            lambda: comm.all_reduce(paddle.ones([4], "int32" if odd else "float32")),
            "float32.*int32",
        ),
        (lambda: (comm.all_gather if odd else comm.all_reduce)(paddle.ones([4])), "reduce.*gather"),
    ]
    for call, sides in calls:
        with pytest.raises(CollectiveError, match=f"(?s)rank 0: .*{sides}"):
            call()
        assert_sums(5)


@on_both_cpu_backends
def test_float16_sums_are_right():
    terms = [draw(50, seed=r).astype("float16") for r in range(degree())]
    total = ParallelGroup().comm.all_reduce(paddle.to_tensor(terms[rank()]))
    close(total.astype("float32"), np.sum(terms, 0, dtype="float64"), 1e-3)


def _allowance(limit):
    reserve = os.posix_fallocate

    def limited(descriptor, offset, size):
        if size > limit:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        reserve(descriptor, offset, size)

    return mock.patch("os.posix_fallocate", limited)


def test_eight_megabytes_pass_through_an_allowance_of_one():
    with variables(), _allowance(2**20):
        assert_sums(2**21)
        assert ParallelGroup().comm.transport == "shared memory"


def test_no_allowance_falls_back_to_gloo_and_says_why():
    with (
        variables(),
        _allowance(0),
        pytest.warns(FallbackWarning, match=r"cannot reserve \d+ bytes"),
    ):
        assert_sums(100)
        assert vl.explain().to_dict()["collectives"][0]["transport"] == "gloo"
    with variables(VENDOR_LAYERS_STRICT="1"), _allowance(0), pytest.raises(FallbackError):
        assert_sums(100)


def test_the_segment_is_small_and_has_no_name():
    assert_sums(2**20)
    lines = [
        line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:vendor" in line
    ]
    assert lines
    for line in lines:
        start, stop = (int(address, 16) for address in line.split()[0].split("-"))
        assert line.endswith("memfd:vendor_layers (deleted)")
        assert stop - start <= degree() * 2**22


def test_sums_run_in_rank_order_whatever_the_size_and_timing():
    comm, shared, own = ParallelGroup().comm, random.Random(0), random.Random(rank())
    for turn in range(80):
        count = int(2 ** shared.uniform(0, 21))
        terms = [np.random.default_rng([turn, r]).random(count, "float32") for r in range(degree())]
        time.sleep(0.003 * (own.random() < 0.1))
        mine = paddle.to_tensor(terms[rank()])
        np.testing.assert_array_equal(comm.all_reduce(mine).numpy(), sum(terms))
        np.testing.assert_array_equal(comm.all_gather(mine).numpy(), np.concatenate(terms))


def test_ranks_that_chose_differently_all_raise():
    chosen = "native" if rank() == 1 else "cpu"
    sides = r"(?s)rank 0: backend cpu.*rank 1: backend native"
    with variables(VENDOR_LAYERS_BACKEND=chosen), pytest.raises(BackendError, match=sides):
        vl.RowParallelLinear(6, 4)(paddle.ones([2, 6]))
