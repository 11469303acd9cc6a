"""`assert_matches_dense` passes right models on each axis, and names what is wrong in others."""

import dataclasses

import llama
import numpy as np
import paddle
import pytest
import stages
from axes import draw
from meshes import FOUR, FOUR_NPUS, THREE, named, use_mesh
from paddle import nn

import vendor_layers as vl
from vendor_layers import mpu, ops
from vendor_layers.testing import assert_matches_dense

CONFIG = llama.Config(13, 10, 7, 2, 6, 2, head_dim=4, initializer_range=0.2, qkv_bias=True)
EXPERTS = {"num_experts": 3, "shared_expert_intermediate_size": 5, "router_aux_loss_coef": 1.0}


def batch():
    ids = np.random.default_rng(mpu.get_data_parallel_rank()).integers(0, 13, [2, 2, 7])
    return ids[0], ids[1]


def build(mesh, **options):
    config = dataclasses.replace(CONFIG, tp_2d="x" in mesh or "y" in mesh, **options)
    return lambda: (stages.StagedLlama if "pipeline" in mesh else llama.Llama)(config)


@FOUR
@pytest.mark.parametrize(
    "mesh",
    [
        {"context": 2, "tensor": 2},
        {"context": 2, "y": 2},
        {"x": 4},  # which replicates key-value heads
        {"expert": 2, "pipeline": 2},
    ],
    ids=named,
)
def test_the_example_matches(mesh):
    use_mesh(**mesh)
    assert_matches_dense(build(mesh, **(EXPERTS if "expert" in mesh else {})), batch())


@THREE
def test_interleaved_stages_match():
    use_mesh(pipeline=3)
    config = dataclasses.replace(CONFIG, num_hidden_layers=7, **EXPERTS)
    assert_matches_dense(lambda: stages.StagedLlama(config, 2), batch())


@FOUR
@FOUR_NPUS
def test_outputs_may_be_cut_along_two_axes():
    class Cut(nn.Layer):
        def __init__(self):
            super().__init__()
            self.up = vl.ColumnParallelLinear2D(5, 10, has_bias=True, output_sizes=(3, 7))

        def forward(self, x):
            return self.up(mpu.scatter_to_2d_parallel_region(mpu.get_batch_on_this_cp_rank(x, 0)))

    for mesh in {"x": 2, "y": 2}, {"context": 2, "x": 2}:
        use_mesh(**mesh)
        assert_matches_dense(Cut, draw(7, 2, 5).astype("float32"))


@FOUR
def test_attention_without_its_group_is_named(monkeypatch):
    use_mesh(context=2, tensor=2)
    attention = ops.attention
    monkeypatch.setattr(ops, "attention", lambda *qkv, group, **rest: attention(*qkv, **rest))
    with pytest.raises(AssertionError, match=r"(?s)context size 2, .*layers\.0\.self_attn.*group"):
        assert_matches_dense(build({}), batch())


@FOUR
def test_every_stage_names_a_wrong_gradient_of_the_last(monkeypatch):
    use_mesh(pipeline=2, tensor=2)

    def doubled(self, config):
        nn.Layer.__init__(self)
        self.layer = ops.RMSNorm(config.hidden_size)
        factor = mpu.get_tensor_model_parallel_world_size()
        self.layer.weight.register_hook(lambda grad: grad * factor)

    monkeypatch.setattr(stages.Norm, "__init__", doubled)
    with pytest.raises(AssertionError, match=r"(?s)parameter 3\.layer\.weight .*2 times too"):
        assert_matches_dense(build({"pipeline"}, sequence_parallel=True), batch())


@FOUR
def test_explain_draws_the_mesh():
    use_mesh(expert=2, y=2)
    report, me = vl.explain(), paddle.distributed.get_rank()
    assert report.to_dict()["mesh"] == {"axes": {"expert": 2, "tensor_y": 2}, "rank": me}
    drawn = "Mesh tensor_y 0 tensor_y 1 expert 0 rank 0 rank 1 expert 1 rank 2 rank 3 Backends"
    assert drawn.replace(f"rank {me}", f"rank {me} (this)") in " ".join(str(report).split())
