"""What the patches of PaddleNLP's model classes share."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vendor_layers.integrations.common import Function, Wrapper


@contextmanager
def overridden(config: Any, option: str, value: Any) -> Iterator[None]:
    """Not a copy: layers keep the config that they are given, and users change it later."""
    before = getattr(config, option)
    setattr(config, option, value)
    try:
        yield
    finally:
        setattr(config, option, before)


def for_model_forward(wrapper: Wrapper) -> Wrapper:
    """PaddleNLP withholds `return_dict` and the like from a patch whose signature lacks them."""

    def signed(forward: Function) -> Function:
        patched: Any = wrapper(forward)
        patched.__signature__ = inspect.signature(forward)
        return patched

    return signed
