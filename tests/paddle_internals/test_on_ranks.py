"""What `paddle_internals` relies on in a job of several ranks."""

import gc
from unittest import mock

import paddle
import pytest
from paddle import nn
from paddle.distributed import fleet as paddle_fleet
from paddle.distributed.fleet.utils import sequence_parallel_utils

from vendor_layers import mpu
from vendor_layers.errors import UnsupportedError
from vendor_layers.paddle_internals import amp, fleet, groups, layers, optimizers, reducers, stores

ME = paddle.distributed.get_rank()
pytestmark = pytest.mark.ranks(4, initialize=False)
ON_A_DEVICE = pytest.mark.ranks(2, emulate="npu")


def start(options=(), **degrees):
    mpu.destroy_model_parallel()
    strategy = paddle_fleet.DistributedStrategy()
    strategy.hybrid_configs = {f"{axis}_degree": n for axis, n in ({"dp": 1} | degrees).items()}
    for name in options:
        setattr(strategy.hybrid_configs["mp_configs"], name, True)
    paddle_fleet.init(is_collective=True, strategy=strategy, log_level="ERROR")
    paddle.seed(0)  # fleet gives each rank a seed of its own
    return fleet.hybrid_groups()


@pytest.mark.parametrize(
    ("degree", "axis"),
    [("dp", "data"), ("sharding", "sharding"), ("sep", "context"), ("pp", "pipeline")],
)
def test_fleet_builds_each_axis_that_we_name(degree, axis):
    hybrid = start(mp=2, **{degree: 2})
    found = {name: g.ranks for name, g in fleet.axis_groups(hybrid).items() if g.nranks > 1}
    assert found == {"tensor": [ME & 2, ME | 1], axis: [ME & 1, ME | 2]}
    sizes = [(name, size) for name, size in fleet.dimensions(hybrid).items() if size > 1]
    assert sizes == [(axis, 2), ("tensor", 2)]
    assert fleet.other_degrees(hybrid) == {}
    assert set(fleet.axis_groups(hybrid).values()) <= set(fleet.all_groups(hybrid))


def test_fleet_shows_a_degree_that_it_ignores():
    assert fleet.other_degrees(start(dp=4, ep=2)) == {"ep_degree": 2}


def test_fleet_has_each_tensor_option_that_we_read():
    names = ["mp_async_allreduce", "mp_skip_c_identity", "mp_fused_linear_param_grad_add"]
    names += ["sp_async_reduce_scatter", "recompute_allgather"]
    for options in (names, []):
        start(options, mp=4)
        assert [name for name in names if fleet.tensor_option(name)] == options


def test_fleet_takes_its_groups_from_us_and_keeps_count():
    first = fleet.axis_groups(start(mp=2, dp=2))["tensor"]
    assert fleet.axis_groups(start(mp=2, dp=2))["tensor"] is first
    ids = []
    paddle.distributed.all_gather_object(ids, paddle.distributed.new_group([0, 1, 2, 3]).id)
    assert len(set(ids)) == 1


def test_optimizers_of_fleet_reduce_through_one_function_and_wrap_the_clip():
    start(mp=2, dp=2)
    layer, clip = nn.Linear(1, 1), nn.ClipGradByGlobalNorm(1)
    inner = paddle.optimizer.SGD(1.0, layer.parameters(), grad_clip=clip)
    optimizer = paddle_fleet.distributed_optimizer(inner)
    assert optimizers.nesting(optimizer)[-1] is inner and optimizers.clips(optimizer)[0][0] is clip
    name = optimizers.FLEET_REDUCTION.rpartition(".")[2]
    with mock.patch(f"{type(optimizer).__module__}.{name}") as reduction:
        optimizer.step()
    reduction.assert_called_once()


def test_optimizers_of_fleet_list_every_sharding_ranks_parameters():
    start(sharding=4)
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(4)))
    optimizer = paddle_fleet.distributed_optimizer(paddle.optimizer.SGD(1.0, model.parameters()))
    assert list(map(len, optimizers.parameter_groups(optimizer))) == [8]


def test_reducers_hooks_of_paddles_can_be_found_and_paused():
    start(mp=4)
    layer = nn.Linear(1, 1)
    sequence_parallel_utils.mark_as_sequence_parallel_parameter(layer.bias)
    sequence_parallel_utils.register_sequence_parallel_allreduce_hooks(layer, 1, False)
    gc.collect()
    (hook,) = [h for h in reducers.find_other_reducers().hooks if h.parameter_id == id(layer.bias)]
    for change, expected in ((hook.pause, 1), (hook.resume, 4)):
        change()
        layer.clear_gradients()
        layer(paddle.ones([1, 1])).sum().backward()
        assert layer.bias.grad.item() == expected


def test_reducers_hooks_that_are_kept_otherwise_are_refused():
    start(mp=4)
    factory = "create_non_fused_allreduce_gradient_hook"
    with (
        mock.patch.object(sequence_parallel_utils, factory, lambda *given: lambda: given),
        pytest.raises(UnsupportedError, match="summed twice"),
    ):
        reducers.find_other_reducers()


def test_reducers_data_parallel_can_be_found_and_unwrapped():
    start(dp=4)
    layer = nn.Linear(1, 1)
    wrapped = paddle.DataParallel(layer)
    assert reducers.find_other_reducers().averaged[id(layer.bias)] == [0, 1, 2, 3]
    assert layers.unwrapped(wrapped) is layer


def test_stores_count_keep_text_and_are_private_to_each_gloo_group():
    start(dp=4)
    own = stores.host_store()
    client = stores.join_store(own.address)
    client.set("text", "é")
    assert (client.add("count", 2), own.add("count", 0), own.get("text")) == (2, 2, "é")
    address = own.address
    del own
    with pytest.raises(stores.STORE_ERRORS):
        stores.join_store(address)
    before = len(stores._group_stores)
    paddle.distributed.new_group([0, 1, 2, 3])
    assert len(stores._group_stores) == before + 1


@pytest.mark.ranks(4, initialize=False)
@ON_A_DEVICE
def test_groups_collectives_write_into_their_first_tensor():
    if not paddle.distributed.is_initialized():
        start(dp=4)
    world = groups.world()
    library, size = groups.Library(world.process_group), world.nranks
    x, gathered = paddle.full([1], ME), paddle.zeros([size])
    library.all_gather(gathered, x)
    library.all_reduce(x, "max")
    library.broadcast(source := paddle.full([1], ME), 1)
    assert (gathered.tolist(), x.item(), source.item()) == (list(range(size)), size - 1, 1)


@ON_A_DEVICE
def test_groups_on_a_device_have_the_rest_and_amp_can_be_entered_again():
    library, out = groups.Library(groups.world().process_group), paddle.zeros([1])
    mine = paddle.to_tensor([1.0, 2.0]) * (ME + 1)
    library.start_reduce_scatter(out, mine)()
    assert out.item() == 3 * (ME + 1)
    library.all_to_all(swapped := paddle.zeros([2]), mine, [1, 1], [1, 1])
    assert swapped.tolist() == [ME + 1, 2 * (ME + 1)]
    library.receive(mine, 0) if ME else library.send(mine, 1)
    assert mine.tolist() == [1, 2]
    with paddle.amp.auto_cast(dtype="bfloat16"):
        again = amp.current_autocast()
        with amp.without_autocast():
            assert amp.autocast_dtype() is None
    with again():
        assert amp.autocast_dtype() == paddle.bfloat16
