"""Packed attention on Ascend's variable-length call, and that call's stand-in on the emulator."""

from functools import partial
from unittest import mock

import numpy as np
import paddle
import pytest
import ranks
from packing import assert_attends, check_random_call, heads, visibility
from support import variables

import vendor_layers as vl
from vendor_layers import ops
from vendor_layers.backend import AttentionOptions, Documents
from vendor_layers.backends.npu import fused
from vendor_layers.integrations import row_indices
from vendor_layers.resolver import resolve
from vendor_layers.testing import emulator

npu = ranks.stand_in("paddle_custom_device.npu")
pytestmark = pytest.mark.ranks(2, emulate="npu", devices=[2, 3])
IDS = np.array([[0, 0, 0, 0, 0, 1, 0, 0, 0], [3, 3, 4, 4, 4, 4, 4, 4, 4]])
HALVES = "float16", "bfloat16"


def reasons():
    return " ".join(found["reason"] for found in vl.explain().to_dict()["fallbacks"])


def check(ids, causal=True, window=None, mask=None, half=HALVES[0]):
    batch, tokens = (1, 300) if ids is None else ids.shape
    visible, given = visibility(tokens, tokens, causal, ids, window), {}
    if ids is not None:
        given["segment_ids"] = paddle.to_tensor(ids)
    if mask is not None:
        visible, given["mask"] = visible & mask, paddle.to_tensor(mask)
    attend = partial(ops.attention, causal=causal, window=window, **given)
    assert_attends(attend, heads(batch, tokens, None, 2, 1), visible, half)


def test_documents_take_one_call_and_nothing_falls_back():
    ends = np.array([[9] * 3 + [5] * 2 + [9] * 4, [4] * 4 + [7] * 3 + [0] * 2])
    with variables(VENDOR_LAYERS_STRICT="1"):
        npu.calls.clear()
        for half in HALVES:
            for causal, window in (True, None), (False, None), (True, 3):
                check(IDS, causal, window, half=half)
            visible = visibility(9, 9, True) & (np.arange(9)[:, None] < ends[:, None, None])
            attend = partial(row_indices.attend, row_indices=paddle.to_tensor(ends), causal=True)
            assert_attends(attend, heads(2, 9), visible, half)
        assert resolve().calls["packed_attention"] == npu.calls["flash_attention_npu"] == 8
        check(None, window=20)  # in two pieces
        assert npu.calls["flash_attention_npu"] == 10


def test_what_it_declines_runs_in_pieces_on_the_plain_kernel():
    for expected, call in {
        "without a mask": partial(check, IDS, mask=np.arange(9)[None] != 2),
        "2,000 documents": partial(check, np.tile([0, 0, 1], (1001, 1))),
    }.items():
        with variables():
            call()
            assert expected in reasons() and resolve().calls["attention"] >= 2
    with variables():
        check(np.tile([0, 0, 1], (1000, 1)))
        assert not reasons()
    with variables(), mock.patch.object(npu, "version", lambda: {"cann": "7.0.1"}):
        check(IDS)
        assert "CANN 7.0.1" in reasons() and resolve().calls["attention"]
    with variables(VENDOR_LAYERS_NPU_CHIP="950"):
        check(IDS)
        assert "chip 950" in reasons() and resolve().calls["attention"]
    assert (
        "is_varlen"
        in fused.refuse_packing(lambda a, b, c, d, e, f, g, h, i, j: 0, "a2", "8").reason
    )


def test_lengths_that_are_too_long_to_try_are_refused():
    def refusal(causal, *offsets):
        x = mock.Mock(shape=(1, offsets[-1], 1, 4), dtype=paddle.float16)
        options = AttentionOptions(causal, None, 0.5, Documents(np.array([0, *offsets])))
        return fused.OPERATORS["packed_attention"].refusal(x, x, x, options)

    assert refusal(True, 65536, 131072) is None and refusal(False, 1, 10**6) is None
    assert "65,536" in refusal(True, 1, 65538).reason
    assert "1,000,000" in refusal(False, 1, 10**6 + 1).reason


def test_the_portable_form_needs_no_kernel_that_ascend_lacks():
    with variables(VENDOR_LAYERS_BACKEND="native"):
        for seed in range(15):
            check_random_call(seed, ("float32", *HALVES)[seed % 3])
        assert not reasons()


def test_later_layers_do_not_wait_for_the_device_on_the_portable_path():
    x, ids = paddle.ones([2, 9, 2, 8]), paddle.to_tensor(IDS, place=paddle.CPUPlace())
    with variables(VENDOR_LAYERS_BACKEND="native"):
        for _ in range(2):
            before = emulator.host_waits()
            ops.attention(x, x, x, causal=True, segment_ids=ids, window=3)
        assert emulator.host_waits() == before


def test_the_stand_in_keeps_the_plugins_contract():
    def call(ends=(2, 2, 6), key_ends=None, dtype="int32", mask=None, shape=(6, 1, 8)):
        x = paddle.ones(shape, "float16")
        lengths = (n and paddle.to_tensor(n, dtype) for n in (ends, key_ends or ends))
        flags = 0.0, False, False, False, False, True
        return npu.flash_attention_npu(x, x, x, None, mask, *lengths, *flags)[0].numpy()

    assert (call() == 1).all()
    for rule, change in {"int32": {"dtype": "int64"}, "actual_seq_q_len": {"ends": None}}.items():
        with pytest.raises(ValueError, match=rule):
            call(**change)
    for rule, change in {
        "cumulative lengths": {"ends": (2, 4)},
        r"\[B, S, N, D\]": {"key_ends": (2, 6)},
        r"\[T, N, D\]": {"shape": (1, 6, 1, 8)},
        "2K sequences": {"ends": tuple(range(1, 2050)), "shape": (2049, 1, 8)},
        "longest query": {"mask": paddle.zeros([6, 6], "bool")},
        "no whole row": {"mask": paddle.ones([4, 4], "bool")},
    }.items():
        with pytest.warns(RuntimeWarning, match=f"{rule}.*unwritten memory"):
            assert np.isnan(call(**change)).all()
