"""Fleet's own layers and operators, started with --retrofit, against NumPy in float64."""

import numpy as np
import paddle
import pytest
from paddle.distributed import collective, fleet
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.utils import mix_precision_utils
from paddle.distributed.fleet.utils import sequence_parallel_utils as sp

import vendor_layers
from vendor_layers.errors import UsageError

pytestmark = pytest.mark.ranks(4, retrofit=True, initialize=False)

rng = np.random.default_rng(0)
X, W, B, DY = (rng.normal(size=shape) for shape in ((4, 3, 8), (8, 6), (6,), (4, 3, 6)))


@pytest.fixture(scope="module", autouse=True)
def own_fleet():
    """Four ranks make sub-groups, which Paddle's gloo gets wrong."""
    global GROUP, RANK
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 2, "mp_degree": 2, "pp_degree": 1}
    fleet.init(is_collective=True, strategy=strategy, log_level="WARNING")
    GROUP = fleet.get_hybrid_communicate_group().get_model_parallel_group()
    RANK = GROUP.rank


def mine(whole, axis):
    return whole if axis is None else np.split(whole, 2, axis)[RANK]


def tensor(array):
    return paddle.to_tensor(array, "float32", stop_gradient=False)


def close(found, expected):
    assert list(found.shape) == list(np.shape(expected))
    np.testing.assert_allclose(found.numpy(), expected, rtol=1e-5, atol=1e-5)


def matmuls():
    return vendor_layers.explain().to_dict()["operations"]["matmul"]["calls"]


def assert_linear(layer, x_axis, y_axis):
    axis = layer.weight.split_axis
    bias_axis = 0 if axis == 1 else None
    layer.weight.set_value(mine(W, axis).astype("float32"))
    layer.bias.set_value(mine(B, bias_axis).astype("float32"))
    sp.register_sequence_parallel_allreduce_hooks(layer, 1, False)
    x, before = tensor(mine(X, x_axis)), matmuls()
    y = layer(x)
    y.backward(tensor(mine(DY, y_axis)))
    close(y, mine(X @ W + B, y_axis))
    close(x.grad, mine(DY @ W.T, x_axis))
    close(layer.weight.grad, mine(np.einsum("sbi,sbo->io", X, DY), axis))
    close(layer.bias.grad, mine(DY.sum((0, 1)), bias_axis))
    assert matmuls() - before == 3


def test_column_layer():
    for gather in (False, True):
        layer = meta_parallel.ColumnParallelLinear(8, 6, has_bias=True, gather_output=gather)
        assert_linear(layer, None, None if gather else 2)


def test_row_layer():
    for split in (False, True):
        layer = meta_parallel.RowParallelLinear(8, 6, input_is_parallel=split)
        assert_linear(layer, 2 if split else None, None)


def test_sequence_layers():
    assert_linear(sp.ColumnSequenceParallelLinear(8, 6, has_bias=True, gather_output=False), 0, 2)
    assert_linear(sp.RowSequenceParallelLinear(8, 6, input_is_parallel=True), 2, 0)


def test_embedding():
    layer = meta_parallel.VocabParallelEmbedding(8, 6)
    layer.weight.set_value(mine(W, 0).astype("float32"))
    ids = np.arange(12).reshape(4, 3) * 3 % 8
    y = layer(paddle.to_tensor(ids))
    y.backward(tensor(DY))
    close(y, W[ids])
    close(layer.weight.grad, mine(np.einsum("sbi,sbo->io", np.eye(8)[ids], DY), 0))


def test_loss():
    labels = np.arange(12).reshape(4, 3) % 8
    softmax = np.exp(X) / np.exp(X).sum(-1, keepdims=True)
    picked, counted = np.eye(8)[labels], (labels != 5)[..., None]
    for given in (labels, labels[..., None]):
        logits = tensor(mine(X, 2))
        loss = meta_parallel.ParallelCrossEntropy(ignore_index=5)(logits, paddle.to_tensor(given))
        loss.backward(tensor(DY[..., :1]))
        close(loss, -np.log((softmax * picked).sum(-1, keepdims=True)) * counted)
        close(logits.grad, mine((softmax - picked) * counted * DY[..., :1], 2))
    both = mp_ops._c_softmax_with_cross_entropy(logits, paddle.to_tensor(labels), GROUP, True)
    close(both[1], mine(softmax, 2))


def test_a_nearly_certain_token_keeps_a_loss_above_zero():
    logits = tensor(mine(np.array([[30, -50, 15.5, -50]]), 1))
    loss = meta_parallel.ParallelCrossEntropy()(logits, paddle.to_tensor([0]))
    assert loss.item() == pytest.approx(np.exp(-14.5), abs=2**-23)  # float32's step at 1


def test_operators():
    own, total = X * (RANK + 1), X * 3  # a different tensor on each rank, and their sum
    for operator, x, y, dy, dx in [
        (lambda x: collective._c_identity(x, group=GROUP), X, X, own, total),
        (lambda x: collective._mp_allreduce(x, group=GROUP), own, total, X, X),
        (lambda x: collective._c_concat(x, group=GROUP), mine(X, 2), X, total, mine(total, 2)),
        (lambda x: collective._c_split(x, GROUP), X, mine(X, 2), mine(total, 2), total),
        (sp.ScatterOp.apply, X, mine(X, 0), mine(total, 0), total),
        (sp.GatherOp.apply, mine(X, 0), X, total, mine(total, 0)),
        (sp.AllGatherOp.apply, mine(X, 0), X, own, mine(total, 0)),
        (sp.ReduceScatterOp.apply, own, mine(total, 0), mine(X, 0), X),
    ]:
        leaf = tensor(x)
        out = operator(leaf)
        close(out, y)
        out.backward(tensor(dy))
        close(leaf.grad, dx)


def test_an_uneven_sequence_is_refused():
    row = sp.RowSequenceParallelLinear(8, 6, input_is_parallel=True)
    for operator in (sp.ScatterOp.apply, sp.ReduceScatterOp.apply, row):
        with pytest.raises(UsageError, match=r"3 rows.*Pad the sequence"):
            operator(paddle.ones([3, 4]))


def marked_layer():
    layer = paddle.nn.Linear(8, 6)
    for parameter in layer.parameters():
        sp.mark_as_sequence_parallel_parameter(parameter)
    return layer


def test_hooks_sum_once_for_each_accumulated_step():
    for fused in (False, True):
        layer = marked_layer()
        sp.register_sequence_parallel_allreduce_hooks(layer, 2, fused)
        for _ in range(2):
            layer.clear_gradients()
            for _ in range(2):
                layer(tensor(mine(X, 0))).backward(tensor(mine(DY, 0)))
            close(layer.weight.grad, 2 * np.einsum("sbi,sbo->io", X, DY))
            close(layer.bias.grad, 2 * DY.sum((0, 1)))


@pytest.mark.parametrize("main_grad", [False, True])
def test_hooks_sum_each_addition_once_when_a_recomputed_layer_runs_twice(main_grad):
    layer = marked_layer()
    if main_grad:
        mix_precision_utils.MixPrecisionLayer(layer, "float16")
    for fused in (False, True):  # as a script and its Trainer both do
        sp.register_sequence_parallel_allreduce_hooks(layer, 3, fused)
    outputs = [fleet.utils.recompute(layer, tensor(mine(X, 0))) for _ in range(2)]
    sum(outputs).backward(tensor(mine(DY, 0)))
    close(layer.bias.main_grad if main_grad else layer.bias.grad, 2 * DY.sum((0, 1)))


def test_our_reducer_knows_of_the_hooks():
    for fused in (False, True):
        layer = marked_layer()
        sp.register_sequence_parallel_allreduce_hooks(layer, 1, fused)
        reducer = vendor_layers.mpu.GradientReducer(layer)
        layer(tensor(mine(X, 0))).backward(tensor(mine(DY, 0)))
        reducer.finish()
        close(layer.bias.grad, DY.sum((0, 1)))


def test_distributed_model_broadcasts_its_inputs():
    class Model(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.column = meta_parallel.ColumnParallelLinear(8, 6)
            self.column.weight.set_value(mine(W, 1).astype("float32"))

        def forward(self, x, *, extra):
            return self.column(x), extra["rows"][0], extra["flag"]

    x = tensor(X + RANK)
    extra = {"rows": [paddle.arange(3 + RANK)], "flag": paddle.to_tensor(RANK == 0), "text": "a"}
    y, rows, flag = fleet.distributed_model(Model())(x, extra=extra)
    y.backward(tensor(DY))
    close(y, X @ W)
    close(x.grad, DY @ W.T)
    assert rows.tolist() == [0, 1, 2] and bool(flag)


def test_collectives_ran_on_our_communicator():
    entries = vendor_layers.explain().to_dict()["collectives"]
    assert GROUP.ranks in [entry["ranks"] for entry in entries]
    assert "gloo" not in [entry["transport"] for entry in entries], entries
