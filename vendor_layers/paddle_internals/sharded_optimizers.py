"""Repairs of fleet's sharded optimizers, and what PaddleFormers reads of its wrappers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from vendor_layers.paddle_internals.optimizers import nesting


def accumulators_wrapper(inherited: Callable[..., None]) -> Callable[..., None]:
    """Stage 2 inherits a method that makes no moments, so a flex checkpoint has none to fill."""

    def create_accumulators(optimizer: Any, block: Any, parameters: Any) -> None:
        optimizer._optim._create_accumulators(block, parameters)

    return create_accumulators


def slice_wrapper(create: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Under `split_param`, a clip would count a weight once for each stage that is tied to it."""

    def create_slice(optimizer: Any, parameter: Any) -> Any:
        piece = create(optimizer, parameter)
        piece.is_firstly_shared = getattr(parameter, "is_firstly_shared", True)
        return piece

    return create_slice


def as_wrapped(optimizer: Any) -> Any:
    """Something whose inner optimizer is the one that updates."""
    return optimizer if len(nesting(optimizer)) > 1 else SimpleNamespace(_inner_opt=optimizer)


@contextmanager
def with_inner_attribute(optimizer: Any) -> Iterator[None]:
    """For code that reads the inner optimizer without asking whether there is one."""
    if hasattr(optimizer, "_inner_opt"):
        yield
        return
    optimizer._inner_opt = None
    try:
        yield
    finally:
        del optimizer._inner_opt


def installed_clip(optimizer: Any) -> Any:
    """With fleet's wrapper, if it has one."""
    return nesting(optimizer)[-1]._grad_clip
