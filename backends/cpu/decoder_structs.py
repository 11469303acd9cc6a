"""A decoder's weights as the structs of kernels/decoder.h, which point at the tensors' memory."""

from __future__ import annotations

import ctypes
import struct
from typing import Any

from paddle import Tensor

from vendor_layers.backend import (
    DecoderBlock,
    DecoderWeights,
    Experts,
    GatedMlp,
    LinearMap,
    Norm,
    Refusal,
)
from vendor_layers.backends.cpu.memory import NOT_ON_HOST, is_on_host, refuse_unless_float32
from vendor_layers.backends.cpu.quantized import FLOAT32_KIND, KINDS, panel_values
from vendor_layers.paddle_internals.storage import shared_run
from vendor_layers.tensors import contiguous
from vendor_layers.toolkit import NF4_LEVELS

_LINEAR_MAP, _NORM, _LOW_RANK = map(struct.Struct, ("13q", "qdd", "5qd"))
_NO_MAP, _NO_NORM = bytes(_LINEAR_MAP.size), bytes(_NORM.size)
_NO_MLP = 2 * _NO_MAP + bytes(8)
_ACTIVATIONS = ("silu", "gelu", "gelu_tanh")


def address_of(data: bytes) -> int:
    return ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0


class DecoderStructs:
    """It keeps alive all that `decoder` points at.

    Attributes:
        widest, narrow, experts, panel: The sizes that the working memory must have. They are those
            of the widest product, of the highest rank, of a router, and of decoded rows.
        head_change: The outputs of the head if it has an adapter, and otherwise 0.
        refusal: Why the kernels must not read these tensors, if so.
    """

    def __init__(self, weights: DecoderWeights) -> None:
        self._kept: list[Any] = []
        self.refusal: Refusal | None = None
        self.widest = self.narrow = self.experts = self.panel = 0
        self._levels = self._keep(NF4_LEVELS.tobytes())
        embedding, head = self._map(weights.embedding), self._map(weights.head)
        self.widest = weights.embedding.outputs  # the head writes straight to the logits
        self.head_change = weights.head.outputs if weights.head.adapters else 0
        blocks = self._keep(b"".join(map(self._block, weights.blocks)))
        sizes = weights.embedding.outputs, weights.heads, weights.key_heads, weights.head_width
        counts = weights.first_id, len(weights.blocks)
        start = struct.pack("6q2d", *sizes, *counts, weights.embedding_scale, weights.logit_cap)
        end = self._norm(weights.norm) + struct.pack("q", blocks)
        self.decoder = start + embedding + head + end

    def _keep(self, data: bytes) -> int:
        self._kept.append(data)
        return address_of(data)

    def _address(self, x: Tensor | None, is_float32: bool = True) -> int:
        if x is None:
            return 0
        if not is_on_host(x):
            self.refusal = NOT_ON_HOST
        elif is_float32 and not self.refusal:
            self.refusal = refuse_unless_float32(x)
        # Another tensor on its memory, since `on_token` could make `x` give that up.
        self._kept.append(x := shared_run(contiguous(x), 0, x.shape[0]))
        return x.data_ptr()

    def _norm(self, norm: Norm | None) -> bytes:
        return _NO_NORM if norm is None else _NORM.pack(self._address(norm.weight), *norm[1:])

    def _map(self, given: LinearMap | None) -> bytes:
        if given is None:
            return _NO_MAP
        weight, rows, width = given[:3]
        rows, width = (width, rows) if given.transposed else (rows, width)
        kind = KINDS.get(weight.dtype, FLOAT32_KIND)
        self.widest = max(self.widest, rows, width)
        if kind != FLOAT32_KIND:
            self.panel = max(self.panel, panel_values(rows, width))
        adapters = b""
        for down, up, scale, first_output in given.adapters:
            rank, outputs = up.shape[-2:]
            self.narrow = max(self.narrow, rank)
            factors = self._address(down), self._address(up)
            adapters += _LOW_RANK.pack(*factors, rank, first_output, outputs, scale)
        return _LINEAR_MAP.pack(
            self._address(weight, kind == FLOAT32_KIND),
            self._address(given.scales),
            self._levels,
            self._address(given.starts, False),
            *(kind, rows, width, weight.shape[-1] * weight.element_size()),
            0 if given.scales is None else given.scales.shape[-1],
            given.transposed,
            self._address(given.bias),
            self._keep(adapters) if adapters else 0,
            len(given.adapters),
        )

    def _mlp(self, mlp: GatedMlp | None) -> bytes:
        if mlp is None:
            return _NO_MLP
        activation = struct.pack("q", _ACTIVATIONS.index(mlp.activation))
        return self._map(mlp.gate_up) + self._map(mlp.down) + activation

    def _block(self, block: DecoderBlock) -> bytes:
        norms = block.attention_norm, block.query_norm, block.key_norm, block.attention_output_norm
        parts = [*map(self._norm, (*norms, block.mlp_norm, block.mlp_output_norm))]
        parts += self._map(block.qkv), self._map(block.output)
        options = block.window or 0, block.rotation, block.interleaved, block.scale
        parts.append(struct.pack("3qd", *options))
        if isinstance(mlp := block.mlp, Experts):
            self.experts = max(self.experts, mlp.router.outputs)
            parts += self._mlp(mlp.stack), self._mlp(mlp.shared)
            parts += self._map(mlp.router), self._map(mlp.shared_gate)
            parts.append(struct.pack("2q", mlp.top_k, mlp.normalize))
        else:
            parts += self._mlp(mlp), _NO_MLP, 2 * _NO_MAP, bytes(16)
        return b"".join(parts)
