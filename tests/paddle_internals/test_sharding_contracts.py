"""What we rely on in Paddle's sharded optimizers."""

import inspect
import pkgutil
from types import SimpleNamespace

import numpy as np
import paddle
from paddle import nn
from paddle.distributed.fleet.utils.tensor_fusion_helper import FusedCommBuffer

from vendor_layers.paddle_internals import (
    autograd,
    fused_buffers,
    group_sharded,
    runs,
    sharded_optimizers,
    storage,
)
from vendor_layers.paddle_internals.groups import group_of_one


def test_runs_a_graph_sees_a_parameter_return_and_its_gradient_may_be_flat():
    layer, x = nn.Linear(2, 3, bias_attr=False), paddle.to_tensor([[1.0, 2.0]], stop_gradient=False)
    loss, node = layer(x).sum(), autograd.node_of(layer.weight)
    runs.give_run(layer.weight, 4)
    runs.release(layer.weight)
    assert not storage.has_value(layer.weight) and autograd.node_of(layer.weight) == node
    runs.restore(layer.weight, paddle.arange(8, dtype="float32"))
    loss.backward()
    assert x.grad.tolist() == [[3, 12]]
    kept = storage.alias(layer.weight.grad)
    layer.weight.clear_gradient(False)
    autograd.attach_gradient(layer.weight, paddle.ones([4]))
    assert kept.tolist() == [[1] * 3, [2] * 3] and layer.weight.grad.shape == [4]
    assert runs.as_updated(layer.weight).name == layer.weight.name


def test_group_sharded_wrappers_work_with_the_fields_that_we_fill():
    layer = nn.Linear(2, 2, nn.initializer.Constant(1.0))
    wrapper = object.__new__(group_sharded.ShardedOptimizer)
    group_sharded.fill_optimizer(
        wrapper, paddle.optimizer.SGD(1.0, layer.parameters()), group_of_one(0)
    )
    group_sharded.name_owners(wrapper, lambda _: 0)
    layer(paddle.ones([1, 2])).sum().backward()
    wrapper.step()
    np.testing.assert_array_equal(layer.weight.numpy(), 0)
    assert len(wrapper._segment_params()[0]) == len(wrapper.param2rank) == 2
    assert all(map(pkgutil.resolve_name, [group_sharded.FUNCTION, group_sharded.SCALER]))


def test_sharded_optimizers_lend_an_inner_attribute():
    optimizer = paddle.optimizer.SGD(1.0, nn.Linear(1, 1).parameters())
    with sharded_optimizers.with_inner_attribute(optimizer):
        assert optimizer._inner_opt is None
    assert not hasattr(optimizer, "_inner_opt")
    assert sharded_optimizers.as_wrapped(optimizer)._inner_opt is optimizer


def test_fused_buffers_keep_their_group_where_we_look():
    assert "self._comm_group = comm_group" in inspect.getsource(FusedCommBuffer)
    assert fused_buffers.group_of(SimpleNamespace(_comm_group=7)) == 7
    assert callable(pkgutil.resolve_name(fused_buffers.REDUCE))
