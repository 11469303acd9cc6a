"""`parallelize`, against the same model in Paddle's own layers."""

import copy
import warnings
from unittest import mock

import numpy as np
import paddle
import plain_models as plain
import pytest
from paddle import nn
from support import close, degree, whole

import vendor_layers as vl
from vendor_layers import checkpoint, mpu
from vendor_layers.errors import UsageError
from vendor_layers.mesh import sharded_init


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("options", [{"tied": True}, {"tied": False, "padding": 3}], ids=str)
def test_values_names_ties_and_gradients_stay(sequence_parallel, options):
    dense, model = plain.build(**options), plain.build(**options)
    before = {name: (parameter, parameter.name) for name, parameter in model.state_dict().items()}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        vl.parallelize(model, plain.plan(sequence_parallel))
    assert list(model.state_dict()) == list(before)
    assert all(before[n][0] is p and before[n][1] == p.name for n, p in model.state_dict().items())
    assert model.blocks[0].up.weight.shape == [plain.WIDTH, plain.INNER // degree()]
    assert isinstance(model.blocks[0].up, vl.ColumnSequenceParallelLinear) == sequence_parallel
    reducer = mpu.GradientReducer(model)
    close(plain.backward(model), plain.backward(dense))
    reducer.finish()
    for (name, ours), theirs in zip(model.named_parameters(), dense.parameters(), strict=True):
        np.testing.assert_array_equal(whole(ours), theirs.numpy(), name)
        close(whole(ours, ours.grad), theirs.grad.numpy())
    close(plain.logits(copy.deepcopy(model)), plain.logits(dense).numpy())


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("inside_the_guard", [False, True])
def test_a_lazy_model_stays_lazy_and_then_starts_or_loads_as_the_dense_one(inside_the_guard):
    def lazy():
        with paddle.LazyGuard():
            model = plain.Model()
            if inside_the_guard:
                return vl.parallelize(model, plain.plan())
        return vl.parallelize(model, plain.plan())

    dense, drawn, loaded = plain.build(), lazy(), lazy()
    assert not any(parameter._is_initialized() for parameter in drawn.parameters())
    checkpoint.load(dense.state_dict(), loaded)
    paddle.seed(0)
    for parameter in (*drawn.parameters(), *loaded.parameters()):
        parameter.initialize()
    for model in (drawn, loaded):
        close(plain.logits(model), plain.logits(dense).numpy())


@pytest.mark.parametrize(
    "initializer",
    [
        None,
        nn.initializer.Normal(1, 2),
        nn.initializer.TruncatedNormal(),
        nn.initializer.Uniform(),
        nn.initializer.XavierNormal(),
        nn.initializer.KaimingUniform(),
        nn.initializer.KaimingNormal(mode="fan_out"),
    ],
    ids=lambda initializer: type(initializer).__name__,
)
@pytest.mark.ranks(3)
def test_a_large_weight_is_drawn_in_runs_with_paddles_own_values(initializer):
    paddle.seed(1)
    expected = [nn.Linear(701, 803, initializer).weight.numpy() for _ in range(2)]
    paddle.seed(1)
    with mock.patch.object(sharded_init, "Parameter", wraps=sharded_init.Parameter) as runs:
        column = vl.ColumnParallelLinear(701, 803, initializer, output_sizes=(400, 403))
        row = vl.RowParallelLinear(701, 803, initializer)
    assert 0 < max(call.args[0][0] for call in runs.call_args_list) < 701 / 2
    for layer, values in zip((column, row), expected, strict=True):
        np.testing.assert_array_equal(whole(layer.weight), values)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"*.qvk_proj": "colwise"}, r"'\*.qvk_proj' in the plan .* are: blocks.\*.qkv_proj"),
        ({"*.up": "columnwise"}, "or to one of colwise"),
        ({"*.norm": "colwise"}, "does not fit blocks.0.norm.* not a LayerNorm"),
        ({"*.down": vl.Rowwise(granularity=4)}, "blocks.0.down.* granularity 4"),
        ({"embed": "replicated"}, "not the table of an embedding that the plan splits"),
    ],
)
def test_a_faulty_plan_changes_nothing(change, message):
    model = plain.build()
    with pytest.raises(UsageError, match=message):
        vl.parallelize(model, plain.plan() | change)
    assert [type(layer) for layer in model.sublayers()] == [
        type(layer) for layer in plain.build().sublayers()
    ]


def test_tied_layers_are_split_alike_or_refused():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    with pytest.raises(UsageError, match="splits in two ways"):
        vl.parallelize(model, {"0": "colwise", "1": "rowwise"})
    with pytest.raises(UsageError, match="1 shares a parameter with 0"):
        vl.parallelize(model, {"0": "colwise"})


@pytest.mark.ranks(3)
def test_a_norm_that_a_sequence_parallel_plan_leaves_out_gets_the_dense_gradient():
    plan = plain.plan(sequence_parallel=True)
    del plan["*.norm"]
    dense, model = plain.build(), vl.parallelize(plain.build(), plan)
    close(plain.backward(model), plain.backward(dense))
    paddle.optimizer.SGD(0.0, model.parameters()).step()
    close(model.blocks[0].norm.weight.grad, dense.blocks[0].norm.weight.grad.numpy())
