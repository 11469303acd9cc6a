"""The memory that large tensors come from, as the system counts it."""

import gc
import mmap
import resource
from pathlib import Path

import numpy as np
import pytest
from support import variables

import vendor_layers as vl
from vendor_layers.backends.cpu import memory

MIB = 1 << 20


def filled(mebibytes, value=1):
    return memory.empty([int(mebibytes * MIB) // 4]).fill_(value)


@pytest.fixture
def growth():
    """How many MiB the process has gained."""

    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / MIB

    vl.explain(), gc.collect(), filled(1), vl.release_memory()
    start = resident()
    return lambda: resident() - start


def test_memory_that_a_view_holds_is_neither_reused_nor_given_back(growth):
    chance, live = np.random.default_rng(0), []
    for turn in range(300):
        if live and chance.random() < 0.5:
            view, value = live.pop(chance.integers(len(live)))
            assert (view.numpy() == value).all()
        else:
            live.append((memory.empty([2, chance.integers(2**14, 2**19)]).fill_(turn)[1], turn))
        if turn % 7 == 0:
            vl.release_memory()
    assert len({memory.empty([512, 512]).data_ptr() for _ in range(3)}) == 1
    with variables(VENDOR_LAYERS_NO_POOL="1"):
        vl.explain()
        assert memory.pool is None


@pytest.mark.parametrize("keeps_some", [False, True])
def test_growing_batches_leave_little_more_than_the_last(growth, keeps_some):
    kept = []
    for size in range(40, 60, 2):
        batch = filled(size)
        kept += [filled(size / 20, size)] * keeps_some
        del batch
        assert growth() < 1.25 * (size + 30 * keeps_some) + 40
    assert all(x.min() == x.max() > 0 for x in kept)


def test_release_memory_gives_back_what_lies_between_live_tensors(growth):
    tensors = [filled(size) for _ in range(30) for size in (1.5, 0.25)]
    assert growth() > 45
    del tensors[::2]
    vl.release_memory()
    assert growth() < 30 * 0.25 + 8 and all(x.min() == 1 for x in tensors)


def test_a_step_of_steady_shapes_touches_no_new_memory(growth):
    def faults_of_a_step():
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        activations = [filled(size) for size in (3, 9, 1, 20) * 3]
        del activations
        filled(90)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    first, _, *later = (faults_of_a_step() for _ in range(5))
    assert min(later) <= first / 10
