"""Makes PaddleNLP's embeddings, heads and losses give at any degree what they give at degree 1.

Its Llama keeps whole a vocabulary that the degree does not divide. Here the other families do too.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from paddle import Tensor, nn

from vendor_layers.integrations.common import Function, overridden
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.patching.wrappers import around

_is_whole: ContextVar[bool] = ContextVar("is_whole", default=False)


def stays_whole(config: Any) -> bool:
    return config.vocab_size % max(config.tensor_parallel_degree, 1) != 0


@contextmanager
def whole_unless_divisible(config: Any) -> Iterator[None]:
    """Elsewhere fleet's embedding goes on refusing: its user's loss expects shares."""
    if stays_whole(config):
        config.tensor_parallel_output = False  # which makes the model choose the plain loss
    token = _is_whole.set(stays_whole(config))
    try:
        yield
    finally:
        _is_whole.reset(token)


@around
def embedding_wrapper(init: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    if _is_whole.get():
        kwargs["mp_group"] = ParallelGroup.alone().group
    init(self, *args, **kwargs)


@around
def head_wrapper(init: Function, self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
    degree = 1 if stays_whole(config) else config.tensor_parallel_degree
    with overridden(config, "tensor_parallel_degree", degree):
        init(self, config, *args, **kwargs)


def without_padding(padding: int, layer: Any, inputs: tuple[Tensor, ...], out: Tensor) -> Tensor:
    return out * (inputs[0] != padding).unsqueeze(-1).astype(out.dtype)


def zero_padding(embedding: Any, config: Any) -> None:
    """Fleet's embedding has no `padding_idx`, so it would read and train that row."""
    if config.pad_token_id is not None and not isinstance(embedding, nn.Embedding):
        padding = config.pad_token_id + config.vocab_size * (config.pad_token_id < 0)
        embedding.register_forward_post_hook(functools.partial(without_padding, padding))


@around
def glm_loss_wrapper(forward: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    """ChatGLM's parallel loss is a mean over the labelled tokens, and its plain one over all."""
    out, config = forward(self, *args, **kwargs), self.config
    labels = inspect.signature(forward).bind(self, *args, **kwargs).arguments.get("labels")
    if labels is None or config.tensor_parallel_degree <= 1 or not config.tensor_parallel_output:
        return out
    loss = out[0] * (labels != -100).astype(out[0].dtype).mean()
    return (loss, *out[1:]) if isinstance(out, tuple) else dataclasses.replace(out, loss=loss)
