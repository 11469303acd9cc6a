"""What `paddle_internals` relies on. On a new Paddle, a failing test names what has changed."""

import gc
import inspect
import pkgutil
import re
import weakref
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.amp.auto_cast import amp_global_state
from paddle.distributed import fleet as paddle_fleet
from paddle.distributed.fleet.utils import mix_precision_utils

from vendor_layers import paddle_internals, patching
from vendor_layers.paddle_internals import (
    amp,
    autograd,
    devices,
    dualpipe,
    fleet,
    layer_state,
    layers,
    leaf_hooks,
    main_grad,
    operators,
    optimizers,
    owners,
    p2p,
    parameters,
    random,
    recorded,
    storage,
    tracing,
)
from vendor_layers.paddle_internals.optimizer_state import OptimizerState
from vendor_layers.tensors import Mapping, view


def linear():
    return nn.Linear(2, 2, nn.initializer.Constant(1.0))


def backward(layer):
    layer(paddle.ones([1, 2])).sum().backward()


def helper_methods_called_in(module):
    return set(re.findall(r"_p2p_helper\.([a-z]\w+)\(", inspect.getsource(module)))


def test_p2p_has_every_method_that_the_schedules_call():
    assert (
        {"recv_forward"} < helper_methods_called_in(dualpipe.schedules) <= {*vars(p2p.Neighbours)}
    )


def test_dualpipe_has_its_helpers_methods_and_all_that_communicates():
    fleets = dualpipe.dualpipev
    assert {"append_isend"} < helper_methods_called_in(fleets) <= {*vars(dualpipe.Batches)}
    methods = re.split(r"\n    def ", inspect.getsource(fleets))[1:]
    talking = [m for m in methods if re.search(r"batch_isend_irecv|distributed\.", m)]
    assert [m.partition("(")[0] for m in talking] == [
        "_commit_and_wait_comm",
        "_broadcast_final_loss",
    ]


def test_every_module_is_imported_by_a_contract():
    sources = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    for path in Path(paddle_internals.__file__).parent.glob("[a-z]*.py"):
        assert f"def test_{path.stem}_" in sources, f"{path.name} has no contract"


def test_recorded_calls_and_updates_pass_through_these():
    layer, seen = linear(), []
    optimizer = paddle.optimizer.SGD(1.0, layer.parameters())
    update = pkgutil.resolve_name(recorded.APPLY_GRADIENTS)

    def watched(self, params_grads, **options):
        seen.extend(recorded.pairs_of(params_grads))
        assert not recorded.has_overflowed(self)
        return update(self, params_grads, **options)

    backward(layer)
    with mock.patch(recorded.APPLY_GRADIENTS, watched):
        optimizer.step()
    assert [p.name for p, _ in seen] == [p.name for p in layer.parameters()]
    assert recorded.host_gradient(seen[0][1], [2, 2]).tolist() == [[1, 1], [1, 1]]
    assert not recorded.host_values(recorded.updated_copy(optimizer, layer.weight)).any()
    assert type(layer).__call__ is pkgutil.resolve_name(recorded.CALL)
    assert paddle.amp.GradScaler.step is pkgutil.resolve_name(recorded.SCALER_STEP)


def test_recorded_models_are_found_from_their_parts():
    model = nn.Sequential(nn.Sequential(layer := linear()), nn.Conv2D(1, 1, 1))
    assert recorded.outermost_holder(layer) is model and not recorded.is_wrapper(model)
    assert recorded.layer_of(layer.weight) is layer
    assert recorded.is_channels_first(model[1]) and not recorded.is_channels_first(layer)


def test_operators_take_these_arguments():
    x = paddle.arange(6, dtype="float32").reshape([2, 3])
    values = x.numpy()
    np.testing.assert_array_equal(operators.matmul(x, x, True, False), values.T @ values)
    np.testing.assert_array_equal(operators.add(x, x[0]), values + values[0])
    assert operators.concat([x, x], 0).shape == [4, 3]
    assert operators.empty([3], x.dtype).shape == operators.empty_at([3], x.dtype, x.place).shape
    assert operators.squared_l2_norm(x.t()[1:]).item() == (values[:, 1:] ** 2).sum()
    np.testing.assert_allclose(operators.swiglu(x, x), values**2 / (1 + np.exp(-values)), 1e-6)


def test_operators_reshape_and_slice_without_a_copy():
    block = paddle.zeros([1, 4])
    operators.write_steps(block, paddle.ones([1, 2]), 1, 3)
    assert operators.first_steps(block, 3).tolist() == [[0, 1, 1]]
    assert operators.reshape(block, [4]).data_ptr() == block.data_ptr()


def test_operators_of_the_gpu_exist_and_kernels_are_listed_by_device():
    assert callable(paddle._C_ops.fused_rms_norm_ext)
    assert callable(paddle._C_ops.fused_linear_param_grad_add)
    assert {"float32", "float64"} <= operators.kernel_dtypes("matmul", "cpu")
    assert operators.kernel_dtypes("matmul", "gpu") == set()


def test_storage_can_be_shared_and_can_be_absent():
    x, other = paddle.zeros([4]), paddle.ones([2])
    storage.shared_run(x, 1, 3).fill_(2)
    assert x.tolist() == [0, 2, 2, 0]
    storage.take_over_memory(x, other)
    assert x.tolist() == [1, 1]
    with paddle.LazyGuard():
        assert not storage.has_value(linear().weight)


def test_storage_spans_a_view_from_its_first_element_to_its_last():
    view = paddle.arange(12, dtype="float32").reshape([3, 4])[1:, 1:3]
    assert storage.memory_span(view).tolist() == [5, 6, 7, 8, 9, 10]
    assert operators.squared_l2_norm(storage.memory_span(view)).item() == 355


def test_storage_is_dense_only_for_plain_tensors():
    spread = paddle.distributed.shard_tensor(
        paddle.ones([2]), paddle.distributed.ProcessMesh([0]), [paddle.distributed.Replicate()]
    )
    assert storage.local_piece(spread).is_dense() and paddle.zeros([0]).is_dense()
    assert not spread.is_dense() and not paddle.eye(2).to_sparse_coo(2).is_dense()


def hooked(layer):
    seen = []
    grad = lambda: layer.weight.grad is not None and layer.weight.grad[0, 0].item()  # noqa: E731
    leaf_hooks.around_accumulation(
        layer.weight, lambda _: seen.append(grad()), lambda: seen.append(grad())
    )
    return seen


def test_autograd_assignments_to_a_parameters_gradient_can_be_seen():
    layer, seen = linear(), []
    watched = autograd.watched_grad(lambda p, value: seen.append(p.grad))
    with mock.patch(autograd.GRAD, watched):
        layer.weight.grad = paddle.ones(layer.weight.shape)
    layer.bias.grad = paddle.ones(layer.bias.shape)
    assert seen == [None] and layer.weight.grad.numpy().all()


def test_autograd_hooks_run_before_and_after_an_addition_and_not_for_paddle_grad():
    layer = linear()
    seen = hooked(layer)
    paddle.grad(layer(paddle.ones([1, 2])).sum(), [layer.weight])
    backward(layer)
    backward(layer)
    assert seen == [False, 1, 1, 2]


def test_autograd_hooks_outlast_freezing_loading_and_casting():
    layer = linear()
    layer.weight.stop_gradient = True
    seen = hooked(layer)
    layer.weight.stop_gradient = False
    layer.set_state_dict(linear().state_dict())
    layer.to(dtype="float64").to(dtype="float32")
    backward(layer)
    assert seen == [False, 1]


def test_autograd_hooks_pass_on_an_error_from_before_an_addition():
    layer = linear()
    autograd.before_gradient(layer.weight, mock.Mock(side_effect=ValueError("from the hook")))
    with pytest.raises(Exception, match="from the hook"):
        backward(layer)


def test_autograd_graph_shows_its_steps_and_its_parameters():
    layer = linear()
    (out := paddle.tanh(layer(paddle.ones([1, 2])))).backward()
    graph = autograd.graph_behind([out])
    assert "Tanh" in list(graph.values())[-1].name
    leaves = {address for address, node in graph.items() if node.name == autograd.LEAF}
    assert leaves == set(map(autograd.node_of, layer.parameters())) <= autograd.parameter_nodes()


def test_generators_give_a_seeds_state_and_take_one_back():
    restore = random.cpu_restorer(random.seeded_state(7))
    paddle.seed(7)
    expected = paddle.rand([3]).tolist()
    restore()
    assert paddle.rand([3]).tolist() == expected


def test_layer_names_list_a_layer_under_each_of_its_names():
    shared = linear()
    assert [name for name, _ in layers.named_layers(nn.Sequential(shared, shared))] == [
        "",
        "0",
        "1",
    ]


def test_owners_give_a_parameter_its_layer_and_its_name():
    model = nn.Sequential(("block", nn.Sequential(("up", linear()))))
    found, weight = owners.Owners(), model.block.up.weight
    assert found.layer_of(weight) is model.block.up
    assert found.name_of(weight) == f"block.up.weight ({weight.name})"


def test_layer_state_has_a_batch_norms_statistics():
    layer = nn.BatchNorm1D(2)
    state = layer_state.state_of(layer)
    layer_state.put_state(layer, {key: x.clone() for key, x in state.items()})
    layer(paddle.rand([3, 2]))
    assert [x.tolist() for x in state.values()] == [[0, 0], [1, 1]] and layer._mean.all()


def test_autograd_graph_is_freed_after_we_have_looked_at_it():
    function = Mapping(view, view)
    alive, out = weakref.ref(function), function(linear().weight)
    assert autograd.graph_behind([out, out]) and autograd.node_of(out)
    del function, out
    assert alive() is None


def test_autograd_lets_us_empty_the_pylayers_of_a_block():
    refuse = mock.Mock(side_effect=ValueError("emptied"))
    with patching.apply(autograd.context_patch()), autograd.discarding_graph(refuse):
        out = Mapping(view, view)(linear().weight)
    with pytest.raises(Exception, match="emptied"):
        out.sum().backward()


def test_autograd_adds_to_a_gradient_that_we_wrote_after_it_was_cleared():
    layer = linear()
    backward(layer)
    layer.weight.clear_gradient(True)
    layer.weight.grad.copy_(paddle.ones([2, 2]), False)
    autograd.keep_gradient(layer.weight)
    backward(layer)
    assert layer.weight.grad[0, 0] == 2


def test_autograd_lists_frozen_objects_too():
    marker = []
    gc.freeze()
    try:
        assert any(item is marker for item in autograd.all_objects())
    finally:
        gc.unfreeze()


def test_main_grad_is_added_to_in_place_where_we_can_see_it_coming():
    layer, seen = linear(), []
    mix_precision_utils.MixPrecisionLayer(layer, "float16")
    backward(layer)
    assert main_grad.uses_main_grad(layer.weight) and layer.weight.grad is None
    main_grad.before_next_addition(
        layer.weight, lambda: seen.append(layer.weight.main_grad[0, 0].item())
    )
    assert main_grad.awaits_addition(layer.weight)
    backward(layer)
    backward(layer)
    assert seen == [1] and layer.weight.main_grad[0, 0] == 3
    assert not main_grad.awaits_addition(layer.weight)


def test_amp_state_is_readable_and_can_be_entered_again():
    assert amp.autocast_dtype() is None
    state = paddle.base.core._get_amp_attrs()
    assert {state._amp_level.name, state._amp_dtype} == {"O0", "float32"}
    assert isinstance(state._use_promote, bool) and len(paddle.base.core._get_amp_op_list()) == 2


def test_amp_scaler_follows_what_we_tell_it():
    amp_global_state().amp_dtype = "float16"
    with mock.patch("paddle.amp.grad_scaler._dygraph_tracer"):
        scaler = paddle.amp.GradScaler(True, 64, incr_every_n_steps=2, decr_every_n_nan_or_inf=1)
    amp.update_scaler(scaler, amp.scaler_state(scaler), overflowed=False)
    state, scales = amp.scaler_state(scaler), []
    for overflowed in (False, True, False):
        amp.update_scaler(scaler, state, overflowed)
        scales.append(scaler.scale(paddle.ones([1])).item())
    assert scales == [128, 32, 128] and amp.loss_scale(scaler) == 128
    layer = linear()
    optimizer, before = paddle.optimizer.SGD(1.0, layer.parameters()), layer.weight.tolist()
    backward(layer)
    assert not amp.has_unscaled(scaler, optimizer)
    scaler.unscale_(optimizer)
    assert amp.has_unscaled(scaler, optimizer)
    amp.revise_overflow(scaler, lambda found: not found)
    scaler.step(optimizer)
    assert layer.weight.tolist() == before


def test_devices_place_is_one_object_until_it_is_set():
    place = devices.current_place()
    assert devices.current_place() is place and devices.present_devices() == {"cpu": 1}
    paddle.set_device("cpu")
    assert devices.current_place() is not place


def test_random_streams_have_names_and_the_seed_is_readable():
    paddle.seed(41)
    assert random.initial_seed() == 41
    random.tracker().reset()
    assert not random.has_stream(random.RANK_STREAM)
    random.tracker().add(random.RANK_STREAM, 1)
    assert random.has_stream(random.RANK_STREAM) and random.initial_seed() == 41


def test_parameters_take_an_initializer_and_memory_from_us():
    given = paddle.ParamAttr(name="kept")
    assert parameters.own_attributes(given) is not given and not parameters.own_attributes(False)
    assert isinstance(parameters.default_weight_initializer(), nn.initializer.XavierUniform)
    parameter = parameters.Parameter([2], paddle.float32)
    parameters.initialize_from(parameter, paddle.ones([2]))
    assert parameter.tolist() == [1, 1] and weakref.ref(parameter)() is parameter


def test_parameters_live_in_one_table():
    first, second = linear(), linear()
    parameters.share_parameter_table(second, first)
    parameters.parameter_table(first)["bias"] = replacement = paddle.ones([2])
    assert second.bias is replacement


def test_layers_of_fleet_exist_and_describe_a_shard():
    assert layers.MISSING_SEQUENCE_LAYERS is None
    assert layers.RowParallelLinear is paddle_fleet.meta_parallel.RowParallelLinear
    shard = layers.describe_shard("w", paddle.ones([2, 3]), (4, 3), (2, 0))
    assert (shard.global_shape, shard.global_offset) == ((4, 3), (2, 0))


OPTIMIZERS = [name for name in paddle.optimizer.__all__ if name not in ("Optimizer", "LBFGS")]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_update_through_one_method_and_only_the_listed_take_norms(name):
    """An elementwise one moves an element alike whatever its neighbours' gradients are."""
    seen, moved = [], []
    wrapper = optimizers.update_wrapper_for(lambda *call: nullcontext(seen.append(call[1])))
    for neighbour in (1.0, 1e-9):
        layer = nn.Linear(1, 2, nn.initializer.Assign(np.array([[1, neighbour]], "f")), False)
        optimizer = getattr(paddle.optimizer, name)(0.1, parameters=layer.parameters())
        (layer.weight * paddle.to_tensor([1.0, 7 * neighbour])).sum().backward()
        update = wrapper(paddle.optimizer.Optimizer._apply_optimize)
        with mock.patch(optimizers.UPDATE, update):
            optimizer.step()
        assert seen.pop()[0] is layer.weight
        moved.append(layer.weight[0, 0].item())
    assert (moved[0] != moved[1]) == bool(optimizers.statistical_class(optimizer))


def test_optimizers_have_no_clip_that_we_have_not_seen():
    clips = {name for name in nn.__all__ if name.startswith("ClipGrad")}
    assert clips == {"ClipGradByGlobalNorm", "ClipGradByNorm", "ClipGradByValue"}
    own = type("Own", (nn.ClipGradByNorm,), {"_dygraph_clip": None})
    assert optimizers.is_plain(nn.ClipGradByNorm(1), nn.ClipGradByNorm)
    assert not optimizers.is_plain(own(1), nn.ClipGradByNorm)


def test_optimizers_targets_of_our_patches_exist():
    targets = [optimizers.UPDATE, optimizers.CLIP_FUNCTION, optimizers.FLEET_REDUCTION]
    for target in [*targets, *optimizers.LBFGS_STEPS, *paddle_internals.START_UP_PATCHES]:
        with patching.apply({target: [{"patch_import": "builtins.id", "copies": False}]}):
            assert [
                patch["status"] for patch in patching.applied() if patch["target"] == target
            ] == ["applied"]


@pytest.mark.parametrize("grouped", [False, True])
def test_optimizers_clips_can_be_read_and_set_aside(grouped):
    layer, shared, own = linear(), nn.ClipGradByGlobalNorm(0.1), nn.ClipGradByGlobalNorm(0.2)
    groups = [{"params": [layer.weight]}, {"params": [layer.bias], "grad_clip": own}]
    inner = paddle.optimizer.SGD(1.0, groups if grouped else layer.parameters(), grad_clip=shared)
    optimizer = mix_precision_utils.MixPrecisionOptimizer(inner)
    assert optimizers.nesting(optimizer) == [optimizer, inner]
    assert list(map(len, optimizers.parameter_groups(inner))) == ([1, 1] if grouped else [2])
    assert [clip for clip, _ in optimizers.clips(inner)] == [shared, *[own] * grouped]
    assert [clip for clip, _ in optimizers.clips(optimizer)] == [shared]  # it joins the groups
    backward(layer)
    with optimizers.without_global_clips(optimizer):
        inner.step()
    assert layer.bias.tolist() == [-1, -1]
    inner.step()
    assert -1.15 < layer.bias[0] < -1


def test_optimizer_state_has_slots_that_we_can_make_and_drop():
    layer = linear()
    state = OptimizerState(paddle.optimizer.Adam(0.5, parameters=layer.parameters()))
    assert state.slots(layer.weight) == {} and state.learning_rate == 0.5
    with state.with_slots_for([layer.weight], [layer.bias]):
        assert {"moment1", "moment2", "beta1_pow_acc"} <= set(state.slots(layer.weight))
    assert state.slots(layer.bias) == {} and state.master(layer.weight) is None


def test_tracing_stops_at_an_untraced_function():
    seen = []

    @tracing.untraced
    def note(x):
        seen.append(tracing.building_graph())
        return x + 1

    traced = paddle.jit.to_static(lambda x: note(x * 2), full_graph=False)
    assert traced(paddle.ones([1])).item() == 3 and seen == [False]


def test_fleet_says_nothing_before_it_starts():
    fleet.forget()
    assert fleet.hybrid_groups() is None and not fleet.tensor_option("mp_async_allreduce")


def test_leaf_hooks_are_numbered_in_turn_and_run_with_no_gradient():
    class Nothing(paddle.autograd.PyLayer):
        forward = staticmethod(lambda context, inputs: inputs[0] * 1)
        backward = staticmethod(lambda context, grad: ([None],))

    weight, events = nn.Linear(2, 2).weight, []
    hooks = leaf_hooks.leaf_hooks(weight)
    leaf_hooks.around_accumulation(weight, lambda _: events.append(0), lambda: events.append(1))
    assert [hooks.count_others(weight) for _ in range(2)] == [0, 0]
    weight.sum().backward()
    Nothing.apply([weight]).sum().backward()
    assert events == [0, 1, 0, 1]
    assert weight.grad.tolist() == [[1, 1], [1, 1]]
    weight.register_hook(lambda grad: grad)
    assert hooks.count_others(weight) == 1
