"""Attention with `segment_ids` and `window`, against NumPy in float64 under a dense mask."""

import numpy as np
import paddle
import pytest
from packing import check_random_call, heads, visibility
from support import close, on_both_cpu_backends, reference, tensor, variables

from vendor_layers import ops
from vendor_layers.backend import Backend
from vendor_layers.backends.cpu import CpuBackend
from vendor_layers.errors import UsageError
from vendor_layers.ops.attention import portable
from vendor_layers.resolver import resolve

IDS = np.array([[0, 0, 1, 1, 1, 0, 0], [7, 7, 7, 7, 7, 7, -1]])


@on_both_cpu_backends
def test_random_calls():
    for seed in range(40):
        check_random_call(seed, ("float32", "bfloat16", "float32", "float16")[seed % 4])


@on_both_cpu_backends
def test_junk_stays_in_its_document_and_window():
    arrays, ids = heads(2, 7), paddle.to_tensor(IDS)
    everything = paddle.ones([7, 7], "bool")
    for causal, window in (True, None), (False, None), (True, 2):
        for mask in None, everything, everything[:1]:
            visible = visibility(7, 7, causal, IDS, window)
            wanted = reference.attention(*arrays, False, visible, None)[0]
            wanted[visible[:, 0, :, 2]] = np.nan
            inputs = [x.copy() for x in arrays]
            inputs[1][:, 2], inputs[2][:, 2] = np.nan, np.inf
            inputs = [tensor(x) for x in inputs]
            out = ops.attention(*inputs, causal=causal, mask=mask, segment_ids=ids, window=window)
            np.testing.assert_allclose(out.numpy(), wanted, atol=1e-5)
            out[0, 5:].sum().backward()
            assert all(np.isfinite(x.grad.numpy()[0, 5:]).all() for x in inputs)


def test_the_log_sum_exp_and_dropout_keep_to_documents():
    (query, key, _), ids = heads(2, 7, key_heads=4), paddle.to_tensor(IDS)
    value = np.broadcast_to(np.eye(7)[:, None], (2, 7, 4, 7))  # so the weights come out
    scores = np.einsum("bqhd,bkhd->bhqk", query, key) / 8**0.5
    scores = np.where(visibility(7, 7, True, IDS, 3), scores, -np.inf)
    wanted = np.logaddexp.reduce(scores, -1)
    paddle.seed(0)
    given = {"causal": True, "segment_ids": ids, "window": 3, "return_lse": True, "dropout": 0.25}
    out, lse = ops.attention(*map(tensor, (query, key, value)), **given)
    close(lse, wanted)
    found, weights = out.numpy().swapaxes(1, 2), np.exp(scores - wanted[..., None])
    close(found, np.where(found > 0, weights / 0.75, 0))
    assert 0.1 < (found[weights > 0] == 0).mean() < 0.4


def test_each_document_draws_its_own_dropout():
    paddle.seed(0)
    x = paddle.zeros([1, 24 + 24 + 25, 1, 24])  # equal weights, which the values then show
    ids = np.arange(3).repeat([24, 24, 25])[None]
    value = tensor(np.eye(25, 24)[ops.segment_positions(paddle.to_tensor(ids)).numpy()][:, :, None])
    out = ops.attention(x, x, value, segment_ids=paddle.to_tensor(ids), dropout=0.5)
    first, second, third = out.numpy()[0, [0, 24, 48], 0] > 0
    assert (first != second).any() and (first != third).any()


def test_the_portable_form_never_spans_a_long_row(monkeypatch):
    sizes, written_out = [], portable.written_out

    def noted(query, key, *rest):
        sizes.append(query.shape[1] * key.shape[1])
        return written_out(query, key, *rest)

    monkeypatch.setattr(portable, "written_out", noted)
    x, ids = paddle.ones([1, 4000, 1, 4]), paddle.arange(4000).unsqueeze(0) // 300
    with variables(VENDOR_LAYERS_BACKEND="native"):
        ops.attention(x, x, x, causal=True, segment_ids=ids)
        assert sizes == [100**2, 300**2]
        ops.attention(x, x, x, causal=True, window=300)
    assert max(sizes) == 2 * 300**2


def test_a_backend_with_plain_attention_only_gets_each_document_alone(monkeypatch):
    monkeypatch.setattr(CpuBackend, "packed_attention", Backend.packed_attention)
    with variables(VENDOR_LAYERS_BACKEND="cpu"):
        for seed in range(12):
            check_random_call(seed)
        assert resolve().calls["attention"] >= 24 and not resolve().calls["packed_attention"]


def test_positions_restart_in_each_run():
    found = ops.segment_positions(paddle.to_tensor(IDS, "int32"))
    assert found.dtype == paddle.int64
    assert found.tolist() == [[0, 1, 0, 1, 2, 0, 1], [0, 1, 2, 3, 4, 5, 0]]
    assert ops.segment_positions(paddle.zeros([2, 0], "int64")).shape == [2, 0]


def test_mistakes_are_named():
    x, ids = paddle.ones([2, 7, 2, 4]), paddle.to_tensor(IDS)
    for given, message in [
        ({"segment_ids": IDS}, "integer tensor .* not ndarray"),
        ({"segment_ids": ids.astype("float32")}, "not float32"),
        ({"segment_ids": ids > 0}, "not bool"),
        ({"segment_ids": ids[0]}, r"shape \[7\]"),
        ({"segment_ids": ids[:, :6]}, r"\[2, 7\] \(batch, tokens\), not \[2, 6\]"),
        ({"window": 3}, "needs causal=True"),
        *(({"window": bad, "causal": True}, "whole number from 1") for bad in (0, -1, 2.5, True)),
    ]:
        with pytest.raises(UsageError, match=message):
            ops.attention(x, x, x, **given)
    with pytest.raises(UsageError, match="as many queries as keys"):
        ops.attention(x[:, :1], x, x, segment_ids=ids)
