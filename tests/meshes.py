"""For tests that choose their own mesh. With these marks they all share a few launches."""

from unittest import mock

import paddle
import pytest
from paddle.amp.auto_cast import amp_global_state
from paddle.distributed import fleet

from vendor_layers import mpu

ME, WORLD = paddle.distributed.get_rank(), paddle.distributed.get_world_size()
TWO, THREE, FOUR, EIGHT = (pytest.mark.ranks(count, initialize=False) for count in (2, 3, 4, 8))
NPU = pytest.mark.ranks(2, initialize=False, emulate="npu")
FOUR_NPUS = pytest.mark.ranks(4, initialize=False, emulate="npu", env={"FLAGS_NPU_MC2": "1"})


def use(**degrees):
    """A fleet of the user's own, such as `use(mp=2, sep=2)`. The data axis takes the rest."""
    mpu.destroy_model_parallel()
    strategy, taken = fleet.DistributedStrategy(), 1
    for degree in degrees.values():
        taken *= degree
    configs = {"dp": WORLD // taken, "mp": 1} | degrees
    strategy.hybrid_configs = {f"{axis}_degree": degree for axis, degree in configs.items()}
    fleet.init(is_collective=True, strategy=strategy, log_level="ERROR")
    mpu.initialize_model_parallel()
    return fleet.get_hybrid_communicate_group()


def use_mesh(tensor=None, pipeline=1, context=1, expert=1, x=None, y=None, seed=0, sharding=1):
    """One that `mpu` makes."""
    mpu.destroy_model_parallel()
    mpu.initialize_model_parallel(
        tensor or (x or 1) * (y or 1),
        pipeline,
        context_parallel_size=context,
        expert_parallel_size=expert,
        sharding_parallel_size=sharding,
        tp_x=x,
        tp_y=y,
    )
    mpu.model_parallel_manual_seed(seed)


def start_fleet(stages, micro_batches, tensor=1, p2p_cache_shape=True, **options):
    """A pipeline of the user's own. `options` are fleet's `pp_configs`."""
    mpu.destroy_model_parallel()
    strategy = fleet.DistributedStrategy()
    degrees = {"dp_degree": WORLD // stages // tensor, "pp_degree": stages, "mp_degree": tensor}
    strategy.hybrid_configs = degrees | {"pp_configs": options}
    strategy.pipeline_configs = {
        "accumulate_steps": micro_batches,
        "micro_batch_size": 1,
        "p2p_cache_shape": p2p_cache_shape,
    }
    fleet.init(is_collective=True, strategy=strategy, log_level="ERROR")
    mpu.initialize_model_parallel()
    mpu.model_parallel_manual_seed(4, per_data_rank=True)


def named(mesh):
    return "-".join(f"{axis}{size}" for axis, size in mesh.items())


def scaler(**options):
    # Paddle turns its scaler off on the CPU, although all that it needs works there.
    amp_global_state().amp_dtype = "float16"
    with mock.patch("paddle.amp.grad_scaler._dygraph_tracer"):
        return paddle.amp.GradScaler(True, 1024, decr_every_n_nan_or_inf=1, **options)


def weights(*values):
    """A layer of one-element parameters, and a way to give them gradients."""
    one = paddle.nn.initializer.Constant
    layer = paddle.nn.LayerList(paddle.nn.Linear(1, 1, one(v), bias_attr=False) for v in values)

    def backward(*grads, scale=1.0):
        pairs = zip(layer, grads, strict=True)
        sum(part.weight.sum() * grad * scale for part, grad in pairs).backward()

    return layer, backward


def values(model):
    return pytest.approx([parameter.item() for parameter in model.parameters()], rel=1e-5, abs=1e-6)
