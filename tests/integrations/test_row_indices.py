"""FlashMask's row indices, in the forms that the libraries' collators build, and in any other."""

from functools import partial

import numpy as np
import paddle
import pytest
from packing import assert_attends, heads, visibility
from support import close, draw, reference, tensor

from vendor_layers import ops
from vendor_layers.errors import UsageError
from vendor_layers.integrations import row_indices
from vendor_layers.integrations.common import attention_layer

PACKED = [3] * 3 + [8] * 5 + [12] * 4
PAIR = [9] * 4 + [6] * 2 + [9] * 3  # a prompt, the chosen answer and the rejected one
# None of these needs a mask.
COLLATED = {
    "packed": [PACKED, [12] * 12],
    "PaddleNLP pads with zeros": [[*PACKED[:8], 0, 0, 0, 0], PACKED],
    "PaddleNLP pads on the left": [[0, 0, *[7] * 5, *[12] * 5], PACKED],
    "PaddleFormers pads with positions": [[*PACKED[:8], 8, 9, 10, 11], list(range(12))],
    "PaddleNLP's DPO": [[*PAIR, 9, 9, 9], [12] * 5 + [9] * 4 + [12] * 3],
    "PaddleFormers' packed DPO": [[5, 5, 3, 5, 5, 11, 8, 8, 11, 11, 11, 11]],
    "three answers": [[12] * 3 + [5] * 2 + [9] * 4 + [12] * 3],
    "a window": [np.minimum(PACKED, np.arange(12) + 3), np.arange(12) + 3],
}


def dense(indices, causal, queries, query_heads=4):
    visible = np.ones((*indices.shape[:2], queries, indices.shape[2]), bool)
    for row, head, key in np.ndindex(indices.shape[:3]):
        column, (a, *rest) = visible[row, head, :, key], indices[row, head, key]
        if len(rest) == 3:
            column[a : rest[0]] = column[rest[1] : rest[2]] = False
        elif rest and causal:
            column[a : rest[0]] = False
        else:
            column[a:] = column[: rest[0] if rest else 0] = False
    return visible.repeat(query_heads // indices.shape[1], 1)


def check(indices, causal=True, window=None, mask=None, queries=None, shape=None, dtype="float32"):
    batch, _, keys, _ = indices.shape
    queries = queries or keys
    visible = dense(indices, causal, queries) & visibility(queries, keys, causal, None, window)
    given = paddle.to_tensor(indices.reshape(shape or indices.shape), "int32")
    attend = partial(row_indices.attend, row_indices=given, causal=causal, window=window)
    if mask is not None:
        visible, attend = visible & mask, partial(attend, mask=paddle.to_tensor(mask))
    assert_attends(attend, heads(batch, queries, keys), visible, dtype)


@pytest.fixture
def masks_given(monkeypatch):
    given, attention = [], ops.attention

    def noted(*three, mask=None, **options):
        given.append(mask is not None)
        return attention(*three, mask=mask, **options)

    monkeypatch.setattr(ops, "attention", noted)
    return given


@pytest.mark.parametrize("form", COLLATED)
def test_what_collators_build_needs_no_mask(form, masks_given):
    ends = np.array(COLLATED[form])[:, None, :, None]
    for shape in ends.shape, ends.shape[:3], (len(ends), 12):
        check(ends, shape=shape)
    check(ends.repeat(2, 1), window=12)
    check(np.concatenate([ends, np.full_like(ends, 12)], -1))
    assert masks_given == [False] * 5
    check(ends, dtype="bfloat16")
    check(ends, window=2, dtype="float16")
    check(ends, mask=draw(12, 12) > -1)


def test_documents_that_attend_both_ways_need_no_mask(masks_given):
    ends, starts = np.array(PACKED), np.array([0] * 3 + [3] * 5 + [8] * 4)
    check(np.stack([ends, starts], -1)[None, None], causal=False)
    check(np.stack([ends, np.arange(12)], -1)[None, None], causal=False)
    check(np.stack([ends, ends * 0 + 12, ends * 0, starts], -1)[None, None], causal=False)
    assert masks_given == [False] * 3


def test_any_indices(masks_given):
    chance = np.random.default_rng(0)
    for _ in range(300):
        keys, causal = int(chance.integers(1, 7)), bool(chance.integers(4))
        shape = chance.choice([1, 1, 2]), chance.choice([1] * 6 + [2, 4]), keys
        indices = chance.integers(0, keys + 2, (*shape, chance.choice([1, 1, 1, 2, 4])))
        if chance.integers(3):  # every token sees itself, as in most real forms
            indices[..., 0] = np.maximum(indices[..., 0], np.arange(keys) + 1)
        window = int(chance.integers(1, 5)) if causal and not chance.integers(4) else None
        check(indices, causal, window, queries=int(chance.choice([keys] * 7 + [2])))
    assert 50 < sum(masks_given) < 250


def test_the_log_sum_exp_with_shared_prompts_padding_and_other_widths():
    ends, (query, key, _) = np.array(COLLATED["PaddleNLP's DPO"]), heads(2, 12, key_heads=4)
    visible = dense(ends[:, None, :, None], True, 12) & visibility(12, 12, True)
    value, scores = draw(2, 12, 4, 3), np.einsum("bqhd,bkhd->bhqk", query, key) / 8**0.5
    inputs = *map(tensor, (query, key, value)), paddle.to_tensor(ends)
    out, lse = row_indices.attend(*inputs, causal=True, return_lse=True)
    close(out, reference.attention(query, key, value, False, visible, None)[0])
    wanted = np.logaddexp.reduce(np.where(visible, scores, -np.inf), -1)
    np.testing.assert_allclose(lse.numpy(), wanted, atol=1e-5)


def test_the_layers_of_one_pass_share_a_reading(monkeypatch):
    readings, as_packing = [], row_indices._as_packing
    monkeypatch.setattr(row_indices, "_as_packing", lambda *a: readings.append(a) or as_packing(*a))
    given, layers = paddle.to_tensor([PACKED]), [object(), object()]
    attend = partial(row_indices.attend, row_indices=given, causal=True)
    for ends in np.array([PACKED]), np.array([[*PAIR, 9, 9, 9]]):
        given.set_value(ends)
        for layer in layers:
            token = attention_layer.set(layer)
            visible = dense(ends[:, None, :, None], True, 12) & visibility(12, 12, True)
            assert_attends(attend, heads(1, 12), visible)
            attention_layer.reset(token)
    assert len(readings) == 2


def test_mistakes_are_named():
    x = paddle.ones([2, 6, 4, 8])
    for shape in [6], [2, 5], [3, 6], [2, 3, 6], [2, 1, 6, 3], [2, 1, 6, 1, 1]:
        with pytest.raises(UsageError, match="a batch of 2, 6 keys"):
            row_indices.attend(x, x, x, paddle.ones(shape, "int32"), causal=True)
    with pytest.raises(UsageError, match="integer tensor, not float32"):
        row_indices.attend(x, x, x, paddle.ones([2, 6]), causal=True)
