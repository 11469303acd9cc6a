"""What training and checkpoints must know of parameters that `group_sharded_parallel` shares out.

A parameter in runs may also be whole for a while. The whole is then what counts, since anyone may
have written to it, and the run is brought up to date before it is used.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import paddle
from paddle import Tensor, nn

from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.mesh.portion import Sharder
from vendor_layers.mesh.records import portion_of
from vendor_layers.paddle_internals import operators, optimizers, runs
from vendor_layers.paddle_internals.amp import without_autocast
from vendor_layers.paddle_internals.storage import has_value, shared_run
from vendor_layers.tensors.views import contiguous

_CLIPS = nn.ClipGradByGlobalNorm, nn.ClipGradByNorm, nn.ClipGradByValue

_is_onlooker = ContextVar("only the runs may be read", default=False)


def sharders_of(parameters: Iterable[Tensor]) -> list[Sharder]:
    portions = filter(None, map(portion_of, parameters))
    found = list(dict.fromkeys(portion.sharder() for portion in portions))
    if None in found:
        raise UsageError("The model that group_sharded_parallel shared out is gone. Keep it.")
    return list(filter(None, found))


def note_gradients(parameters: Iterable[Tensor]) -> None:
    for sharder in sharders_of(parameters):
        sharder.note_gradients()


@contextmanager
def generating(parameters: Iterable[Tensor]) -> Iterator[None]:
    with ExitStack() as stack:
        for sharder in sharders_of(parameters):
            stack.enter_context(sharder.generating())
        yield


def is_parked(parameter: Tensor) -> bool:
    """Whether it is whole, but on the host, where the device cannot compute with it."""
    run = runs.run_of(parameter)
    return run is not None and has_value(parameter) and str(parameter.place) != str(run.place)


@contextmanager
def as_onlooker() -> Iterator[None]:
    """For a thread beside the loop's, which may be gathering or freeing any parameter."""
    token = _is_onlooker.set(True)
    try:
        yield
    finally:
        _is_onlooker.reset(token)


@paddle.no_grad()
def held_values(parameter: Tensor) -> Tensor:
    """Its run, if it has one, and else itself."""
    run, portion = runs.run_of(parameter), portion_of(parameter)
    if run is None or portion is None:
        return parameter
    start, stop = portion.window
    if has_value(parameter) and start < stop and not _is_onlooker.get():
        with without_autocast():
            whole = operators.reshape(contiguous(parameter.detach()), [-1])
        shared_run(run, 0, stop - start).copy_(shared_run(whole, start, stop), is_parked(parameter))
    return run


def put_away(parameter: Tensor) -> None:
    """If it has a run, keep only that."""
    if held_values(parameter) is not parameter and has_value(parameter):
        runs.release(parameter)


def require_unsharded(model: nn.Layer, taker: str) -> None:
    """For what replaces a model's parameters, or adds to them."""
    for name, parameter in model.named_parameters() if isinstance(model, nn.Layer) else ():
        if portion_of(parameter) is not None:
            raise UsageError(
                f"{taker} cannot change a model after group_sharded_parallel has shared out "
                f"{name}. Call it first, or on a model that you load from a checkpoint. "
                "checkpoint.export writes merged weights from the model as it is."
            )


def require_known_clip(clip: Any) -> None:
    """For gradients of which a rank has only its portions."""
    clip = optimizers.fleets_global_clip(clip) or clip
    if clip is not None and not any(optimizers.is_plain(clip, kind) for kind in _CLIPS):
        raise UnsupportedError(
            f"Under group_sharded_parallel, {type(clip).__name__} would see only this rank's part "
            'of the gradients. Use one of Paddle\'s three clips, or the level "os".'
        )


def _own_pairs(clip: Any, pairs: optimizers.Pairs) -> optimizers.Pairs:
    pairs = pairs if clip is None else clip(pairs)
    held = [(p, grad) for p, grad in pairs if (own := portion_of(p)) is None or own.is_held]
    return [(runs.as_updated(parameter), grad) for parameter, grad in held]


@contextmanager
def updating(parameters: Sequence[Tensor], clip: Any) -> Iterator[Any]:
    """Yields a clip that also leaves the optimizer only this rank's portions to update."""
    sharders = sharders_of(parameters)
    for sharder in sharders:
        sharder.before_update()
    yield functools.partial(_own_pairs, clip) if sharders else clip
    for sharder in sharders:
        sharder.after_update(parameters)
