"""`KeyValueCache` against a list of tokens."""

import copy
import pickle

import numpy as np
import paddle
import pytest

from vendor_layers import ops
from vendor_layers.errors import UsageError

COPIES = copy.copy, copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))


def tokens(values, dtype="float32"):
    steps = np.reshape(values, [1, -1, 1, 1]) + np.zeros([2, 1, 2, 3])
    return paddle.to_tensor(steps, "float32").astype(dtype)


def check_any_use(dtype):
    chance, caches, results = np.random.default_rng(0), [(ops.KeyValueCache(), [])], []
    for turn in range(90):
        cache, held = caches[chance.integers(len(caches))]
        if turn % 9 == 4:
            caches.append((COPIES[turn % 27 // 9](cache), list(held)))
        elif turn % 5 == 3:
            cache.length = chance.integers(len(held) + 1) if turn % 4 else 0
            del held[cache.length :]
        else:
            new = chance.integers(100, size=chance.choice([1, 1, 3, 130])).tolist()
            held += new
            results.append((cache.append(tokens(new, dtype), tokens(new, dtype)), list(held)))
        assert cache.length == len(held)
    for halves, held in results:  # only now, since nothing that came later may have changed them
        for half in halves:
            assert half.dtype == getattr(paddle, dtype)
            np.testing.assert_array_equal(half.astype("float32").numpy(), tokens(held).numpy())


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_appends_cuts_and_copies_in_any_order(dtype):
    check_any_use(dtype)


@pytest.mark.ranks(2, emulate="npu", devices=[2, 3])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_same_on_an_npu(dtype):
    check_any_use(dtype)


@pytest.mark.parametrize("length", [3, 200, -1, 1.0, True, None, "1"])
def test_a_length_that_would_show_other_memory_is_refused(length):
    cache = ops.KeyValueCache()
    cache.append(tokens([1, 2, 3]), tokens([1, 2, 3]))
    cache.length = 2
    with pytest.raises(UsageError, match="from 0 to 2"):
        cache.length = length
    assert cache.append(tokens([9]), tokens([9]))[0][0, :, 0, 0].tolist() == [1, 2, 9]


def test_an_append_that_is_refused_changes_nothing():
    cache = ops.KeyValueCache()
    cache.append(tokens([1]), tokens([1]))
    for value in (tokens([2], "float16"), tokens([2])[..., :2], tokens([2])[..., 0]):
        with pytest.raises(UsageError, match="cache"):
            cache.append(tokens([2]), value)
    assert cache.append(tokens([9]), tokens([9]))[0][0, :, 0, 0].tolist() == [1, 9]


def test_a_pickle_holds_only_the_tokens():
    cache = ops.KeyValueCache()
    cache.append(tokens([1, 77]), tokens([1, 77]))
    cache.length = 1
    stored = pickle.dumps(cache)
    assert len(stored) < 1000 and np.float32(77).tobytes() not in stored
