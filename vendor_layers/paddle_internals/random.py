"""Paddle's seed and generators, and fleet's named random streams."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import paddle
from paddle.base import core
from paddle.distributed.fleet.layers.mpu import random

from vendor_layers.paddle_internals.devices import current_place

RANK_STREAM: str = random.MODEL_PARALLEL_RNG
tracker = random.get_rng_state_tracker
seed_as_fleet_does = random.model_parallel_random_seed


_FUNCTIONS = "paddle.nn.functional"
# Each takes `training`, and the chance under this name. The other dropouts call the first.
DROPOUTS = {
    f"{_FUNCTIONS}.common.dropout": "p",
    f"{_FUNCTIONS}.common.alpha_dropout": "p",
    f"{_FUNCTIONS}.common.feature_alpha_dropout": "p",
    f"{_FUNCTIONS}.scaled_dot_product_attention": "dropout_p",
    f"{_FUNCTIONS}.flash_attn_qkvpacked": "dropout",
    f"{_FUNCTIONS}.flashmask_attention": "dropout",
    f"{_FUNCTIONS}.flash_attention.flash_attention": "dropout",
    f"{_FUNCTIONS}.flash_attention.flash_attn_unpadded": "dropout",
    "paddle.incubate.nn.functional.fused_dropout_add": "p",
    "paddle.incubate.nn.functional.fused_bias_dropout_residual_layer_norm": "dropout_rate",
}


def _program_drops(program: Any) -> bool:
    if program.training and "_drops" not in vars(program):
        program._drops = "dropout" in str(program._origin_main_program)
    return program.training and program._drops


_PROGRAM = "paddle.jit.dy2static.pir_partial_program.PartialProgramLayer"
# Each with the test of whether its object draws a mask.
DROPPING_METHODS: dict[str, Callable[[Any], bool]] = {
    "paddle.nn.layer.rnn.RNNBase.forward": lambda rnn: bool(rnn.training and rnn.dropout),
    f"{_PROGRAM}.__call__": _program_drops,
    f"{_PROGRAM}.sot_call": _program_drops,
}


def device_generator() -> Any:
    """The one from which this rank's kernels draw."""
    place = current_place()
    if isinstance(place, core.CustomPlace):
        return core.default_custom_device_generator(place)
    if isinstance(place, core.CUDAPlace):
        return core.default_cuda_generator(place.get_device_id())
    if isinstance(place, core.XPUPlace):
        return core.default_xpu_generator(place.get_device_id())
    return core.default_cpu_generator()


def present_stream() -> str | None:
    """The name of fleet's stream that is in use, or None for the default one."""
    index = device_generator().get_state_index()
    return next(
        (name for name, own in tracker().states_.items() if own[_own_index(own)] == index), None
    )


def initial_seed() -> int:
    return core.default_cpu_generator().initial_seed()


def has_stream(name: str) -> bool:
    return name in tracker().states_


def set_stream(name: str, states: list[Any]) -> None:
    if not has_stream(name):  # without `add`, which would seed the CPU's default stream too
        current = paddle.incubate.get_rng_state(use_index=True)
        tracker().states_[name] = paddle.incubate.register_rng_state_as_index()
        paddle.incubate.set_rng_state(current, use_index=True)
    tracker().set_states_tracker({name: states})


def _own_index(states: list[Any]) -> int:
    """Paddle lists the state of every visible device, and a rank draws from one."""
    return int(paddle.get_device().partition(":")[2] or 0) if len(states) > 1 else 0


def export_state(states: list[Any]) -> dict[str, Any]:
    _, seed, offset, engine = states[_own_index(states)].__getstate__()
    return {"seed": seed, "offset": offset, "engine": bytes(engine).decode()}


def imported_state(data: dict[str, Any], device: str | None = None) -> list[Any]:
    """For `paddle.set_rng_state`, with every device's generator in the exported state."""
    states = []
    for present in paddle.get_rng_state(device):
        fields = present.__getstate__()[0], data["seed"], data["offset"], [*data["engine"].encode()]
        states.append(core.GeneratorState.__new__(core.GeneratorState))
        states[-1].__setstate__(fields)
    return states


def seeded_state(seed: int) -> dict[str, Any]:
    """What `export_state` would give after `paddle.seed(seed)`. No stream changes."""
    generator = core.Generator()
    generator.manual_seed(seed)
    return export_state([generator.get_state()])


def cpu_restorer(exported: dict[str, Any]) -> Callable[[], None]:
    """Paddle 3.2's `set_rng_state` fails if it is given a device."""
    (state,) = imported_state(exported, "cpu")
    return functools.partial(core.default_cpu_generator().set_state, state)
