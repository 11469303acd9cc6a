"""Small random decoders, as each tensor rank holds them. They have arrays in place of tensors."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from vendor_layers.backend import (
    DecoderBlock,
    DecoderWeights,
    Experts,
    GatedMlp,
    LinearMap,
    LowRank,
    Norm,
)
from vendor_layers.core.quant_formats import BLOCK
from vendor_layers.testing.kit.arrays import drawing

OPTIONS = ("biased", "normed", "windowed", "gelu", "experts", "shared", "adapted", "unaligned")


class Bfloat16(np.ndarray):
    """Values that the backend gets in that dtype."""


class Design(NamedTuple):
    """`form` is that of the weights, and `options` are among `OPTIONS`."""

    form: str
    options: Collection[str]
    hidden: int = 128
    inner: int = 64
    head_width: int = 32
    words: int = 37


class _Builder:
    def __init__(self, design: Design, seed: Sequence[int], rank: int) -> None:
        self._design, self._rank, self._has = design, rank, design.options.__contains__
        self._whole: Any = drawing([*seed, 0], "float32")
        self._own: Any = drawing([*seed, 1, rank], "float32")
        self._narrow = drawing([*seed, 2, rank], "bfloat16")
        self._chance = np.random.default_rng([*seed, 3, rank])

    def _norm(self, width: int, is_wanted: bool = True) -> Any:
        offset = float(self._has("normed"))
        weight = (1 - offset + self._whole(width, scale=0.3)).astype("float32")
        return Norm(weight, 0.01, offset) if is_wanted else None

    def _weight(self, form: str, shape: Sequence[int], spread: float) -> dict[str, Any]:
        *leading, rows, width = shape
        if form == "float32":
            return {"weight": self._own(*shape, scale=spread)}
        if form == "bfloat16":
            return {"weight": self._narrow(*shape, scale=spread).view(Bfloat16)}
        blocks = 1 if form == "int8" else -(-width // BLOCK) + 2
        scales = (self._chance.uniform(1, 3, (*leading, rows, blocks)) * spread).astype("float32")
        if form == "int8":
            return {"weight": self._chance.integers(-127, 128, shape, np.int8), "scales": scales}
        codes = self._chance.integers(0, 256, (*leading, rows, (width + 1) // 2), np.uint8)
        offsets = np.array([0, 1, 38, 101] if self._has("unaligned") else [0, BLOCK], np.int32)
        return {"weight": codes, "scales": scales, "starts": self._chance.choice(offsets, rows)}

    def _adapters(self, stack: Sequence[int], inputs: int, outputs: int) -> list[LowRank]:
        """One of all the outputs, and one of a run of them."""
        return [
            LowRank(
                self._own(*stack, inputs, rank, scale=inputs**-0.5),
                self._own(*stack, rank, outputs - first, scale=rank**-0.5),
                0.5,
                first,
            )
            for rank, first in ((8, 0), (3, outputs // 2))
            if self._has("adapted")
        ]

    def _map(self, inputs: int, outputs: int, *stack: int, is_sum: bool = False) -> LinearMap:
        transposed = self._design.form in ("int8", "nf4")
        shape = *stack, *((outputs, inputs) if transposed else (inputs, outputs))
        has_bias = self._has("biased") and not stack and not (is_sum and self._rank)
        return LinearMap(
            **self._weight(self._design.form, shape, inputs**-0.5),
            inputs=inputs,
            outputs=outputs,
            transposed=transposed,
            bias=self._own(outputs, scale=0.3) if has_bias else None,
            adapters=self._adapters(stack, inputs, outputs),
        )

    def _mlp(self, activation: str, *stack: int) -> GatedMlp:
        hidden, inner = self._design.hidden, self._design.inner
        down = self._map(inner, hidden, *stack, is_sum=True)
        return GatedMlp(self._map(hidden, 2 * inner, *stack), down, activation)

    def _router(self, scores: int) -> LinearMap:
        hidden = self._design.hidden
        return LinearMap(self._whole(scores, hidden, scale=2 * hidden**-0.5), hidden, scores, True)

    def _block(self, index: int) -> DecoderBlock:
        hidden, width, has = self._design.hidden, self._design.head_width, self._has
        mlp: Any = self._mlp(("gelu", "gelu_tanh")[index] if has("gelu") else "silu")
        if has("experts") and not index:
            shared = (mlp, self._router(1)) if has("shared") else (None, None)
            mlp = Experts(self._router(5), self._mlp("silu", 5), 2, not has("shared"), *shared)
        is_local = has("windowed") and not index
        return DecoderBlock(
            self._norm(hidden),
            self._map(hidden, 8 * width),
            self._map(4 * width, hidden, is_sum=True),
            self._norm(hidden),
            mlp,
            0.8 * width**-0.5,
            3 if is_local else None,
            int(is_local),
            is_local,
            *(self._norm(size, has("normed")) for size in (width, width, hidden, hidden)),
        )

    def whole(self) -> DecoderWeights:
        form, _, hidden, _, width, words = self._design
        table = LinearMap(**self._weight(form, (words, hidden), 1), inputs=words, outputs=hidden)
        is_gemma = self._has("normed")
        tied = table._replace(inputs=hidden, outputs=words, transposed=True)
        return DecoderWeights(
            table._replace(adapters=self._adapters((), words, hidden)),
            [self._block(0), self._block(1)],
            self._norm(hidden),
            self._map(hidden, words) if self._has("biased") else tied,
            *(4, 2, width, self._rank * words),
            *((3.0, 40.0) if is_gemma else (1.0, 0.0)),
        )


def shards_of(design: Design, seed: Sequence[int], degree: int) -> list[DecoderWeights]:
    return [_Builder(design, seed, rank).whole() for rank in range(degree)]
