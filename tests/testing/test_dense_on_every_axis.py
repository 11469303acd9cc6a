"""`assert_matches_dense` passes right models on each axis, and names what is wrong in others."""

import dataclasses

import numpy as np
import paddle
import pytest
import tiny_llama
from axes import draw
from meshes import FOUR, FOUR_NPUS, THREE, named, use_mesh
from paddle import nn
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer

import vendor_layers as vl
from vendor_layers import mpu, ops
from vendor_layers.models import inputs
from vendor_layers.models.block import Block
from vendor_layers.models.layout import ActivationLayout
from vendor_layers.testing import assert_matches_dense

CONFIG = tiny_llama.config(13, 10, 7, 2, 6, 2, head_dim=4, initializer_range=0.2, qkv_bias=True)
EXPERTS = {"num_experts": 3, "shared_expert_intermediate_size": 5, "router_aux_loss_coef": 1.0}


def batch():
    ids = np.random.default_rng(mpu.get_data_parallel_rank()).integers(0, 13, [2, 2, 7])
    return ids[0], ids[1]


def build(**options):
    return lambda: vl.models.CausalLM(dataclasses.replace(CONFIG, **options))


class Stage(nn.Layer):
    def __init__(self, layout):
        super().__init__()
        self.layer = Block(layout)
        (self.tables,) = inputs.rotary_tables(layout.config, np.arange(7)[None], np.array([7]))

    def forward(self, x):
        return self.layer(x, *self.tables)[0]


def assert_stages_match(blocks, last, virtual_stages=None, sequence_parallel=False, **options):
    """The same blocks as fleet's `PipelineLayer`."""

    def staged():
        config = dataclasses.replace(CONFIG, **options)
        layout = ActivationLayout.on_this_mesh(config, sequence_parallel)
        return PipelineLayer(
            [layout.scatter, *[LayerDesc(Stage, layout)] * blocks, LayerDesc(last, 10)],
            mpu.get_pipeline_model_parallel_world_size(),
            loss_fn=lambda out, wanted: (layout.gather(out) * wanted).mean(),
            seg_method="layer:Stage",
            num_virtual_pipeline_stages=virtual_stages,
        )

    x, wanted = draw(2, 14, 10, seed=mpu.get_data_parallel_rank()).astype("float32")
    assert_matches_dense(staged, (x, wanted))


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
def test_the_decoder_matches(mesh):
    use_mesh(**mesh)
    assert_matches_dense(build(**(EXPERTS if "expert" in mesh else {})), batch())


@THREE
def test_interleaved_stages_match():
    use_mesh(pipeline=3)
    assert_stages_match(7, ops.RMSNorm, virtual_stages=2, num_experts=3)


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
        assert_matches_dense(build(), batch())


@FOUR
def test_every_stage_names_a_wrong_gradient_of_the_last():
    use_mesh(pipeline=2, tensor=2)

    class Doubled(ops.RMSNorm):
        def __init__(self, width):
            super().__init__(width)
            factor = mpu.get_tensor_model_parallel_world_size()
            self.weight.register_hook(lambda grad: grad * factor)

    with pytest.raises(AssertionError, match=r"(?s)parameter 3\.weight .*2 times too"):
        assert_stages_match(2, Doubled, sequence_parallel=True)


@FOUR
def test_explain_draws_the_mesh():
    use_mesh(expert=2, y=2)
    report, me = vl.explain(), paddle.distributed.get_rank()
    assert report.to_dict()["mesh"] == {"axes": {"expert": 2, "tensor_y": 2}, "rank": me}
    drawn = "Mesh tensor_y 0 tensor_y 1 expert 0 rank 0 rank 1 expert 1 rank 2 rank 3 Backends"
    assert drawn.replace(f"rank {me}", f"rank {me} (this)") in " ".join(str(report).split())
