"""A model has one stack of matrices for all its experts. Published files have one for each."""

from __future__ import annotations

import re
from collections.abc import Sequence

from vendor_layers.checkpoint.formats.huggingface.folder import misfit
from vendor_layers.checkpoint.formats.stored import Piece, Stored
from vendor_layers.core.layout import Layout

_STACK = re.compile(r"((?:.*\.)?experts)\.(gate_up_proj|down_proj)")
# The layers that a stack's parts come from: in Qwen2-MoE and most others, and in Mixtral.
_PARTS = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "down_proj": (("down_proj",), ("w2",)),
}


def is_stack(name: str, layout: Layout) -> bool:
    return len(layout.shape) == 3 and _STACK.fullmatch(name) is not None


def published_layers(stack: str) -> tuple[tuple[str, ...], ...]:
    """Each way to name the layers of one expert that the stack of this last name joins."""
    return _PARTS[stack]


def spellings(name: str, layout: Layout) -> list[list[list[str]]]:
    """Each way that files name a stack's tensors: by expert, and then by part."""
    match = _STACK.fullmatch(name) if is_stack(name, layout) else None
    if match is None:
        return []
    experts = [f"{match[1]}.{number}" for number in range(layout.shape[0])]
    return [[[f"{e}.{part}.weight" for part in way] for e in experts] for way in _PARTS[match[2]]]


def stack(name: str, experts: Sequence[Sequence[Stored]], axis: int) -> Stored:
    """Whole matrices, seen as the pieces of a stack. An expert's parts are joined along `axis`."""
    first = experts[0][0]
    form = first.dtype, first.layout.shape
    for part in (part for parts in experts for part in parts):
        if (part.dtype, part.layout.shape) != form or part.encoding is not None:
            raise misfit(f"The experts of {name}", (first, part))
    shape, pieces = [len(experts), *first.layout.shape], []
    size = shape[axis]
    for number, parts in enumerate(experts):
        for place, (piece,) in enumerate(part.pieces for part in parts):
            within = ((axis, ((place * size, (place + 1) * size),)),)
            where = ((number, number + 1),), piece.file, piece.offset
            pieces.append(Piece(0, (1, *piece.shape), *where, further=within))
    shape[axis] *= len(experts[0])
    return Stored(name, first.dtype, Layout(tuple(shape), 0), 1, tuple(pieces))
