"""The names of a model's layers."""

from __future__ import annotations

from collections.abc import Iterator

from paddle import nn


def named_layers(model: nn.Layer) -> Iterator[tuple[str, nn.Layer]]:
    """Under the names that `layers.named_tensors` has, whether or not the stages are virtual."""
    named = list(model.named_sublayers(include_self=True, remove_duplicate=False))
    if not getattr(model, "_model_chunks", None):
        yield from named
        return
    shared = {id(layer) for name, layer in named if name.startswith("shared_layers.")}
    for name, layer in named:
        chunk, *rest = name.split(".", 2)
        if not chunk.isdigit():
            yield name, layer
        elif rest and id(layer) not in shared:
            yield ".".join([str(int(chunk) + int(rest[0])), *rest[1:]]), layer
