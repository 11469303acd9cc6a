"""`mpu.linear_cross_entropy`, against NumPy in float64."""

from unittest import mock

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute
from support import close, degree, draw, fill, on_both_cpu_backends, share, tensor, variables, whole

import vendor_layers as vl
from vendor_layers import mpu
from vendor_layers.errors import UsageError
from vendor_layers.parallel.tensor import head_loss

X, INCOMING = draw(7, 2, 6), draw(7, 2)


def targets(vocabulary):
    target = (draw(7, 2, seed=3) * 99).astype("int64") % vocabulary
    target[1, 0] = target[5, 1] = -100
    return target


def expected(table, bias, reduction, smoothing):
    target, logits = targets(len(table)), X @ table.T + bias
    counted = target != -100
    wanted = (1 - smoothing) * (np.arange(len(table)) == target[..., None]) + smoothing / len(table)
    logs = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
    losses = -(wanted * logs).sum(-1) * counted
    shares = {"none": INCOMING, "sum": 3, "mean": 3 / counted.sum()}[reduction] * counted
    dlogits = ((np.exp(logs) - wanted) * shares[..., None]).reshape(-1, len(table))
    loss = {"none": losses, "sum": losses.sum(), "mean": losses.sum() / counted.sum()}[reduction]
    return loss, (dlogits @ table).reshape(X.shape), dlogits.T @ X.reshape(14, 6), dlogits.sum(0)


def compare(reduction, sequence_parallel, is_tied, vocabulary=11, tolerance=1e-5):
    table, bias = draw(vocabulary, 6), draw(vocabulary) * (not is_tied)
    if is_tied:
        layer = vl.VocabParallelEmbedding(vocabulary, 6)
        fill(layer.weight, table)
    else:
        layer = vl.ColumnParallelLinear(6, vocabulary, has_bias=True)
        fill(layer.weight, table.T), fill(layer.bias, bias)
    x = tensor(share(X, 0) if sequence_parallel else X)
    options = {"reduction": reduction, "sequence_parallel": sequence_parallel, "chunk_size": 4}
    options |= {} if is_tied else {"bias": layer.bias, "label_smoothing": 0.2}
    with mock.patch.object(head_loss, "cross_entropy", wraps=head_loss.cross_entropy) as chunks:
        target = paddle.to_tensor(targets(vocabulary))
        loss = mpu.linear_cross_entropy(x, layer.weight, target, **options)
        (loss * (tensor(INCOMING, False) if reduction == "none" else 3)).sum().backward()
    assert max(call.args[1].shape[0] for call in chunks.call_args_list) == 4
    value, dx, dtable, dbias = expected(table, bias, reduction, 0 if is_tied else 0.2)
    close(loss, value, tolerance)
    close(x.grad, share(dx, 0) if sequence_parallel else dx, tolerance)
    close(whole(layer.weight, layer.weight.grad), dtable if is_tied else dtable.T, tolerance)
    if not is_tied:
        close(whole(layer.bias, layer.bias.grad), dbias, tolerance)
    return chunks.call_count


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("sequence_parallel", "is_tied"), [(False, True), (True, False)])
@on_both_cpu_backends
def test_the_loss_and_every_gradient(reduction, sequence_parallel, is_tied):
    assert compare(reduction, sequence_parallel, is_tied) == (8 if reduction == "none" else 4)
    operation = vl.explain().to_dict()["operations"]["accumulate_weight_gradient"]
    assert operation["calls"] == 3 * (vl.explain().backend == "cpu")


@pytest.mark.ranks(3)
def test_a_rank_with_no_vocabulary():
    assert degree() == 3 and compare("mean", False, True, vocabulary=2) == 4


@pytest.mark.ranks(2, emulate="npu")
@variables(VENDOR_LAYERS_STRICT="1")
@pytest.mark.parametrize(("dtype", "passes"), [("bfloat16", 1), ("float16", 2)])
def test_under_auto_cast_float16_waits_for_its_loss_scale(dtype, passes):
    with paddle.amp.auto_cast(dtype=dtype):
        assert compare("mean", False, False, tolerance=3e-2) == 4 * passes


WAYS = {
    "plain": lambda function, x: function(x),
    "checkpoint": mpu.checkpoint,
    "reentrant": recompute,
    "hooks": lambda function, x: recompute(function, x, use_reentrant=False),
}


@pytest.mark.ranks(2, 3)
@pytest.mark.ranks(2, emulate="npu")
@pytest.mark.exhaustive(where="ranks2-(?!npu-hooks)")
@pytest.mark.parametrize("way", WAYS)
def test_multi_token_heads_hold_no_logits_and_one_gradient_of_the_head(way):
    table, factors = draw(11, 6), (1.0, 0.3, 0.2)
    fill((layer := vl.VocabParallelEmbedding(11, 6)).weight, table)
    xs, target, held = [tensor(X) for _ in factors], paddle.to_tensor(targets(11)), []
    forward = head_loss._HeadLoss.forward

    def spy(function, *inputs):
        out, saved = forward(function, *inputs)
        held.append(function.is_early and any(function.needs))
        assert all(x is None or x.ndim < 2 or x.shape[1] == X.shape[-1] for x in saved)
        return out, saved

    def head(x):
        return mpu.linear_cross_entropy(x, layer.weight, target, chunk_size=4)

    with mock.patch.object(head_loss._HeadLoss, "forward", spy):
        for _ in range(2):
            del held[:]
            loss = sum(WAYS[way](head, x) * 3 * n for x, n in zip(xs, factors, strict=True))
            assert held == [way == "plain", False, False]
            loss.backward()
    value, dx, dtable, _ = expected(table, 0, "mean", 0)
    close(loss, 3 * sum(factors) * value)
    close(whole(layer.weight, layer.weight.grad), 2 * sum(factors) * dtable)
    for x, factor in zip(xs, factors, strict=True):
        close(x.grad, 2 * factor * dx)


def test_with_no_target_that_counts_and_with_mistakes():
    layer, x = vl.VocabParallelEmbedding(5, 6), tensor(X)
    loss = mpu.linear_cross_entropy(x, layer.weight, paddle.full([7, 2], -100, "int64"))
    loss.backward()
    assert loss.item() == 0 and not x.grad.numpy().any()
    with pytest.raises(UsageError, match="target 5 is out of range"):
        mpu.linear_cross_entropy(x, layer.weight, paddle.full([7, 2], 5, "int64"))
    with pytest.raises(UsageError, match="targets of shape"):
        mpu.linear_cross_entropy(x, layer.weight, paddle.zeros([7], "int64"))
