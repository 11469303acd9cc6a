"""Runs a whole decoder in kernels/decoder.h, and chooses tokens in kernels/sampling.h."""

from __future__ import annotations

import ctypes
import itertools
import struct
from collections.abc import Iterator, Sequence

import numpy as np
from paddle import Tensor

from vendor_layers.backend import Decoder, DecoderWeights, Rotation, TokenRule
from vendor_layers.backends.cpu.decoder_structs import DecoderStructs, address_of
from vendor_layers.backends.cpu.functions import integers
from vendor_layers.backends.cpu.libraries import Kernels
from vendor_layers.backends.cpu.matmul import FEW_ROWS
from vendor_layers.backends.cpu.memory import empty
from vendor_layers.comm import Communicator
from vendor_layers.paddle_internals.storage import host_array

PASS_TOKENS = 512  # it bounds the working memory, and how long an interrupt waits
_SPARE_TOKENS = 128
_FLOAT32 = np.dtype("float32")


class _Cache:
    """One text's keys and values: `[all blocks' key and value heads, capacity, width]`."""

    def __init__(self, heads: int, width: int, rotations: Sequence[Rotation]) -> None:
        self._heads, self._width = heads, width
        self.length = self._capacity = 0
        self._frequencies = [np.array(r.frequencies, "float64") for r in rotations]
        self._rotations = b"".join(
            struct.pack("2qd", own.ctypes.data, len(own), rotation.factor)
            for own, rotation in zip(self._frequencies, rotations, strict=True)
        )

    def reserve(self, tokens: int) -> None:
        if self.length + tokens <= self._capacity:
            return
        self._capacity = max(self.length + tokens + _SPARE_TOKENS, self._capacity * 3 // 2)
        block = host_array(empty([self._heads, self._capacity, self._width]), _FLOAT32, True)
        if self.length:
            block[:, : self.length] = self._block[:, : self.length]
        self._block: np.ndarray = block
        self._place = block.ctypes.data, address_of(self._rotations), self._capacity

    def span(self, tokens: int) -> bytes:
        """The `struct span` of its next tokens, which count as held from now on."""
        self.length += tokens
        return integers([*self._place, self.length - tokens, tokens])


class KernelDecoder(Decoder):
    def __init__(
        self,
        kernels: Kernels,
        gemm: int,
        weights: DecoderWeights,
        structs: DecoderStructs,
        comm: Communicator | None,
    ) -> None:
        self._run, self._gemm = kernels.decoder_stages, gemm
        self._weights, self._structs, self._comm = weights, structs, comm
        self._stages = 2 * len(weights.blocks) + 2
        self._sized_for = 0, 0

    def new_cache(self, rotations: Sequence[Rotation]) -> _Cache:
        weights, self._rotations = self._weights, len(rotations)
        return _Cache(2 * len(weights.blocks) * weights.key_heads, weights.head_width, rotations)

    def extend(self, caches: Sequence[_Cache], ids: Sequence[Sequence[int]]) -> Tensor:
        for cache, new in zip(caches, ids, strict=True):
            cache.reserve(len(new))
        logits = empty([len(caches), vocabulary := self._weights.head.outputs])
        place = logits.data_ptr()
        for spans, tokens, finished in _passes(caches, ids):
            if self._sized_for != (len(tokens), finished):
                self._allocate(len(tokens), finished)
            given = b"".join(spans), integers(tokens)
            sizes = len(spans), len(tokens), finished, self._rotations
            self._pass(integers([*self._buffers, *map(address_of, given), place, *sizes]))
            place += 4 * vocabulary * finished
        return logits

    def _allocate(self, tokens: int, finished: int) -> None:
        """The buffers of `struct pass`, in its order. Their sizes count floats."""
        structs, hidden = self._structs, self._weights.embedding.outputs
        change = max(tokens * structs.widest * bool(structs.narrow), finished * structs.head_change)
        sizes = [structs.panel * (tokens > FEW_ROWS), tokens * structs.narrow, change]
        tables = 2 * self._weights.head_width * self._rotations
        widths = {
            "residual": hidden,
            "normed": hidden,
            "wide": structs.widest,
            "inner": structs.widest,
            "gathered": hidden,
            "scores": structs.experts,
            "tables": tables,
            "places": 4,
        }
        chosen = 2 * max(tokens, structs.experts)
        sizes += [*(tokens * width for width in widths.values()), chosen]
        ends = list(itertools.accumulate((size + -size % 16 for size in sizes), initial=0))
        self._memory, self._delta = empty(ends[-1:]), empty([tokens, hidden])
        start = self._memory.data_ptr()
        self._buffers = [self._gemm, *(start + 4 * end for end in ends[:-1])]
        self._buffers.append(self._delta.data_ptr())
        self._sized_for = tokens, finished

    def _pass(self, arguments: bytes) -> None:
        decoder, last = self._structs.decoder, self._stages - 1
        if self._comm is None:
            self._run(decoder, arguments, 0, self._stages)
            return
        for stage in range(last):
            self._run(decoder, arguments, stage, stage + 1)
            total = self._comm.all_reduce(self._delta, overwrite=True)
            if total.data_ptr() != self._delta.data_ptr():
                ctypes.memmove(self._delta.data_ptr(), total.data_ptr(), 4 * total.size)
        self._run(decoder, arguments, last, self._stages)


def _passes(
    caches: Sequence[_Cache], ids: Sequence[Sequence[int]]
) -> Iterator[tuple[list[bytes], list[int], int]]:
    """Each pass's spans and ids, and how many of its texts end in it: all, or all but the last."""
    spans: list[bytes] = []
    tokens: list[int] = []
    for cache, new in zip(caches, ids, strict=True):
        while new:
            room = PASS_TOKENS - len(tokens)
            taken, new = new[:room], new[room:]
            spans.append(cache.span(len(taken)))
            tokens += taken
            if len(tokens) == PASS_TOKENS:
                yield spans, tokens, len(spans) - bool(new)
                spans, tokens = [], []
    if spans:
        yield spans, tokens, len(spans)


def choose_token(kernels: Kernels, logits: Tensor, row: int, rule: TokenRule) -> int:
    """From a row of contiguous float32 logits."""
    vocabulary, token = logits.shape[1], ctypes.c_int64()
    numbers = rule.temperature, rule.top_p, rule.min_p, rule.repetition_penalty
    counts = min(rule.top_k, vocabulary), len(rule.seen), len(rule.banned), rule.noise_key
    packed = struct.pack("4d", *numbers) + integers([*counts, *rule.seen, *rule.banned])
    place = logits.data_ptr() + 4 * row * vocabulary
    kernels.choose_token(place, vocabulary, packed, ctypes.byref(token))
    return token.value
