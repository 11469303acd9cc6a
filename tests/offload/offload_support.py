"""Every result is compared bit for bit with that of the same program without offloading."""

import contextlib
import gc

import numpy as np
import paddle
import pytest

import vendor_layers as vl
from vendor_layers.testing import emulator

ON_NPU = pytest.mark.ranks(1, initialize=False, emulate="npu")
ON_XPU = pytest.mark.ranks(1, initialize=False, emulate="xpu")


def assert_same(found, wanted):
    if isinstance(wanted, dict):
        assert found.keys() == wanted.keys()
        found, wanted = [found[key] for key in wanted], list(wanted.values())
    if isinstance(wanted, list | tuple):
        for pair in zip(found, wanted, strict=True):
            assert_same(*pair)
    else:
        found, wanted = np.asarray(found), np.asarray(wanted)
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        assert not np.isnan(wanted).any()
        np.testing.assert_array_equal(found, wanted)


def reported(name):
    return vl.explain().to_dict()["offload"][name]["bytes"]


def device_bytes():
    paddle.device.synchronize()
    gc.collect()
    paddle.ones([1])  # Paddle now frees what it has held back
    return emulator.memory_allocated()


@contextlib.contextmanager
def peak():
    """Gives a list, which afterwards holds the most that the block had on the device."""
    found, before = [], device_bytes()
    emulator.reset_max_memory_allocated()
    yield found
    found.append(emulator.max_memory_allocated() - before)


def fallback_subjects():
    return {entry["subject"] for entry in vl.explain().to_dict()["fallbacks"]}
