"""What packed attention should give, from a dense mask that is written out token by token."""

import itertools
from functools import partial

import numpy as np
import paddle
from support import close, draw, reference, tensor

from vendor_layers import ops
from vendor_layers.ops.declaration import TOLERANCES


def visibility(queries, keys, causal, ids=None, window=None):
    visible = np.ones((1 if ids is None else len(ids), 1, queries, keys), bool)
    for query in range(queries):
        own = query + keys - queries
        if causal:
            visible[..., query, max(own + 1, 0) :] = False
        if window is not None:
            visible[..., query, : max(own + 1 - window, 0)] = False
    for row, values in enumerate(() if ids is None else ids):
        start = 0
        for _, run in itertools.groupby(values):
            stop = start + len(list(run))
            visible[row, 0, start:stop, :start] = visible[row, 0, start:stop, stop:] = False
            start = stop
    return visible


def heads(batch, queries, keys=None, query_heads=4, key_heads=2, width=8):
    shapes = (queries, query_heads), (keys or queries, key_heads), (keys or queries, key_heads)
    return [draw(batch, *shape, width, seed=seed) for seed, shape in enumerate(shapes)]


def assert_attends(attend, arrays, mask, dtype="float32"):
    """`attend(query, key, value)` and its gradients are those of attention under `mask`."""
    tolerance = TOLERANCES[dtype]
    inputs = [paddle.to_tensor(x, "float32").astype(dtype).detach() for x in arrays]
    exact = [x.astype("float32").numpy().astype("float64") for x in inputs]
    wanted, gradients = reference.attention(*exact, False, mask, None)
    for x in inputs:
        x.stop_gradient = False
    out, grad = attend(*inputs), draw(*wanted.shape, seed=9)
    out.backward(paddle.to_tensor(grad, "float32").astype(dtype))
    close(out.astype("float32").numpy(), wanted, tolerance)
    # Together, since those of queries and keys are exactly 0 where each query sees one key.
    found = np.concatenate([x.grad.astype("float32").numpy().ravel() for x in inputs])
    close(found, np.concatenate([x.ravel() for x in gradients(grad)[:3]]), tolerance)


def random_call(seed):
    chance = np.random.default_rng(seed)
    batch, queries = int(chance.integers(1, 4)), int(chance.choice([2, 3, 17, 70, 150, 300]))
    keys, ids, causal = queries, None, bool(chance.integers(4))
    if not causal or chance.integers(3):
        ids = (chance.random((batch, keys)) < chance.choice([0.01, 0.1, 0.6])).cumsum(1) % 2
    elif chance.integers(3):
        queries = int(chance.choice([1, 3, 70, 280]))
    window = None
    if causal and (ids is None or chance.integers(2)):
        window = int(chance.choice([1, 2, 9, 64, 65, 270]))
    bias = draw(*(int(chance.choice([1, n])) for n in (batch, 2, queries, keys)), seed=seed)
    mask = [None, None, bias > -0.7, bias][chance.integers(4)]
    return heads(batch, queries, keys, 2, int(chance.integers(1, 3))), causal, ids, window, mask


def check_random_call(seed, dtype="float32"):
    arrays, causal, ids, window, mask = random_call(seed)
    dense = visibility(arrays[0].shape[1], arrays[1].shape[1], causal, ids, window)
    given = {"causal": causal, "window": window}
    if ids is not None:
        given["segment_ids"] = paddle.to_tensor(ids)
    if mask is not None:
        dense = dense & mask if mask.dtype == bool else np.where(dense, mask, -np.inf)
        given["mask"] = paddle.to_tensor(mask if mask.dtype == bool else mask.astype("float32"))
    assert_attends(partial(ops.attention, **given), arrays, dense, dtype)
    with paddle.no_grad():
        out = ops.attention(*map(tensor, arrays), **given)
    close(out, reference.attention(*arrays, False, dense, None)[0])
