"""`testing.assert_matches_dense` passes right models, and names what is wrong in planted ones."""

import paddle
import pytest
import ranks
from norm_model import Model
from paddle import nn
from support import degree, draw, tensor
from tiny_llama import llama

import vendor_layers as vl
from vendor_layers import mpu, ops
from vendor_layers.errors import UsageError
from vendor_layers.mesh.axes import at_degree_one
from vendor_layers.testing import assert_matches_dense

pytestmark = ranks.MESHES


def assert_finds(build, message, **options):
    with pytest.raises(AssertionError, match=f"(?s){message}"):
        assert_matches_dense(build, tensor(draw(12, 2, 8)), **options)


def test_right_models_pass():
    ids = paddle.to_tensor([[1, 258, 7, 9, 100, 3, 2]]) // (1 + mpu.get_data_parallel_rank())
    for options in ({}, {"sequence_parallel": True, "recompute": True}):
        assert_matches_dense(lambda o=options: llama(**o), (ids, ids))
    assert_matches_dense(Model, {"x": draw(7, 2, 8).astype("float32")})
    assert_matches_dense(
        lambda: nn.Sequential(
            vl.ColumnParallelLinear(8, 24, gather_output=False, output_sizes=(12, 12)), nn.Dropout()
        ),
        tensor(draw(3, 8)),
    )


def test_it_finds_an_unreduced_norm_gradient():
    assert_finds(Model, r"parameter last\.weight.*unreduced.*GradientReducer", reducer=False)


def test_a_missing_or_a_needless_mark_changes_nothing():
    def without_a_mark():
        model = Model()
        model.last = ops.RMSNorm(8)
        return model

    def with_a_needless_one():
        model = Model(sequence_parallel=False)
        mpu.mark_partial_gradient(model.first)
        return model

    for build in (without_a_mark, with_a_needless_one):
        assert_matches_dense(build, tensor(draw(12, 2, 8)))


class HandWrittenRow(nn.Layer):
    def __init__(self, reduces=True, bias_first=False):
        super().__init__()
        self.reduces, self.bias_first = reduces, bias_first
        self.weight = self.create_parameter([24 // mpu.get_tensor_model_parallel_world_size(), 8])
        self.bias = self.create_parameter([8], is_bias=True)
        mpu.set_tensor_model_parallel_attributes(self.weight, True, 0, 1)

    def forward(self, x):
        partial = x @ self.weight + self.bias * self.bias_first
        if not self.reduces:
            return partial
        return mpu.reduce_from_tensor_model_parallel_region(partial) + self.bias * (
            1 - self.bias_first
        )


def mlp(**row):
    column = vl.ColumnParallelLinear(8, 24, gather_output=False)
    return nn.Sequential(("norm", ops.RMSNorm(8)), ("up", column), ("down", HandWrittenRow(**row)))


def test_it_finds_a_missing_all_reduce_and_a_bias_on_every_rank():
    assert_matches_dense(mlp, tensor(draw(3, 8)))
    assert_finds(lambda: mlp(reduces=False), "output of layer down.*all-reduce is missing")
    assert_finds(lambda: mlp(bias_first=True), "output of layer down.*bias is added on every rank")


def test_it_finds_a_missing_copy_to_the_region():
    def build():
        model = mlp()
        model.up.forward = lambda x: x @ model.up.weight
        return model

    assert_finds(build, "gradient of the output of layer norm.*copy_to_tensor_model_parallel")


def test_it_finds_a_fused_weight_without_its_sizes():
    class Gated(nn.Layer):
        def __init__(self):
            super().__init__()
            self.up = vl.ColumnParallelLinear(8, 48, gather_output=False)
            self.down = vl.RowParallelLinear(24, 8, input_is_parallel=True)

        def forward(self, x):
            return self.down(ops.swiglu(self.up(x)))

    assert_finds(Gated, "input of layer down.*output_sizes")


def test_it_finds_an_undeclared_shard():
    assert_finds(lambda: nn.Linear(8, 24 // degree()), "weight.*split by hand")


def test_it_refuses_what_it_cannot_compare():
    x = tensor(draw(9, 8))
    with pytest.raises(UsageError, match="dropout"):
        assert_matches_dense(mlp, x, run=lambda model, x: nn.functional.dropout(model(x)))
    with pytest.raises(UsageError, match="function that returns"):
        assert_matches_dense(mlp(), x)
    with at_degree_one(), pytest.raises(UsageError, match="nothing to compare"):
        assert_matches_dense(mlp, x)
