"""The patches that this package applies on its own: when they come, and that they can go."""

import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer

import vendor_layers as vl
from vendor_layers import mpu, patching


def undo_all():
    for handle in patching.installed().values():
        handle.undo()
    assert patching.installed() == {}


def targets():
    return {row["target"] for row in vl.explain().to_dict()["patches"]}


@pytest.mark.ranks(1, initialize=False)
def test_pipelines_are_patched_when_the_first_is_built():
    undo_all()
    before, forward = targets(), PipelineLayer.forward
    mpu.initialize_model_parallel()
    (added,) = (target for target in targets() - before if ".sharding." not in target)
    assert added.endswith("PipelineLayer.__init__")
    assert PipelineLayer([LayerDesc(nn.Linear, 2, 3)])(paddle.ones([1, 2])).shape == [1, 3]
    assert PipelineLayer.forward is not forward
    undo_all()
    assert PipelineLayer.forward is forward
    assert targets() == before


@pytest.mark.ranks(2, initialize=False)
def test_every_change_to_paddle_is_listed_and_can_be_undone():
    owners = (
        paddle.base.framework.EagerParamBase,
        paddle.autograd.PyLayerContext,
        paddle.distributed,
        paddle.distributed.collective,
        paddle.distributed.fleet.HybridCommunicateGroup,
        paddle.optimizer.Optimizer,
        type(mpu.get_rng_tracker()),
    )

    def members():
        return [{k: v for k, v in vars(o).items() if callable(v) or k == "grad"} for o in owners]

    undo_all()
    before = members()
    for _ in range(2):  # the second mesh uses the groups of the first again
        mpu.destroy_model_parallel()
        mpu.initialize_model_parallel(2)
    layer = vl.ColumnParallelLinear(4, 4)
    with mpu.get_rng_tracker().fork():
        mpu.checkpoint(layer, False, paddle.ones([2, 4])).sum().backward()
    listed = " ".join(targets())
    for name in ("ParamBase.grad", "Context.__init__", "Group.__init__", "_group_impl", ".fork"):
        assert name in listed
    assert members() != before
    undo_all()
    assert members() == before
