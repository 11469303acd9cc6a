"""A whole decoder in float64, with no cache. Its weights have arrays in place of tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from vendor_layers.backend import DecoderBlock, DecoderWeights, Experts, GatedMlp, Rotation
from vendor_layers.ops.quantized import DEQUANTIZE

_ACTIVATIONS = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}


def _matrix(given: Any, expert: Any = ...) -> np.ndarray:
    """`[inputs, outputs]`, with the adapters merged."""
    values = given.weight[expert]
    if given.scales is not None:
        width = given.inputs if given.transposed else given.outputs
        values = DEQUANTIZE.reference(values, given.scales[expert], width, given.starts)[0]
    values = np.array(values.T if given.transposed else values, "float64")
    for down, up, scale, first in given.adapters:
        values[:, first : first + up.shape[-1]] += scale * down[expert] @ up[expert]
    return values


def _mapped(given: Any, x: np.ndarray, expert: Any = ...) -> np.ndarray:
    return x @ _matrix(given, expert) + (0 if given.bias is None else given.bias)


def _normed(norm: Any, x: Any) -> np.ndarray:
    if norm is None:
        return x
    unit = x / np.sqrt((x * x).mean(-1, keepdims=True) + norm.epsilon)
    return unit * (norm.offset + norm.weight)


def _softmax(scores: np.ndarray) -> np.ndarray:
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def _rotated(x: np.ndarray, rotation: Rotation, interleaved: bool) -> np.ndarray:
    pairs = np.arange(len(rotation.frequencies))
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    turns = np.exp(1j * np.arange(len(x))[:, None, None] * rotation.frequencies) * rotation.factor
    turned, x = (x[..., real] + 1j * x[..., imaginary]) * turns, x.copy()
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


def _attention(
    own: DecoderWeights, block: DecoderBlock, x: np.ndarray, rotation: Rotation
) -> np.ndarray:
    heads = _mapped(block.qkv, x).reshape(len(x), -1, own.head_width)
    query, key, value = np.split(heads, [own.heads, own.heads + own.key_heads], 1)
    query = _rotated(_normed(block.query_norm, query), rotation, block.interleaved)
    key = _rotated(_normed(block.key_norm, key), rotation, block.interleaved)
    key, value = (y.repeat(own.heads // own.key_heads, 1).swapaxes(0, 1) for y in (key, value))
    ages = np.arange(len(x))[:, None] - np.arange(len(x))
    is_seen = (ages >= 0) & (ages < (block.window or len(x)))
    scores = np.where(is_seen, query.swapaxes(0, 1) @ key.swapaxes(1, 2) * block.scale, -np.inf)
    return _mapped(block.output, (_softmax(scores) @ value).swapaxes(0, 1).reshape(len(x), -1))


def _gated(mlp: GatedMlp, x: np.ndarray, expert: Any = ...) -> np.ndarray:
    gate, up = np.split(_mapped(mlp.gate_up, x, expert), 2, -1)
    return _mapped(mlp.down, _ACTIVATIONS[mlp.activation](gate) * up, expert)


def _feed_forward(mlp: GatedMlp | Experts, x: np.ndarray, margins: list[float]) -> np.ndarray:
    if isinstance(mlp, GatedMlp):
        return _gated(mlp, x)
    ranked = np.sort(scores := _mapped(mlp.router, x))[:, ::-1]
    margins.append((ranked[:, mlp.top_k - 1] - ranked[:, mlp.top_k]).min())
    weights = _softmax(scores) * (scores >= ranked[:, mlp.top_k - 1, None])
    weights = weights / weights.sum(1, keepdims=True) if mlp.normalize else weights
    out = sum(weight[:, None] * _gated(mlp.stack, x, e) for e, weight in enumerate(weights.T))
    if mlp.shared is None:
        return np.asarray(out)
    gate = 1 if mlp.shared_gate is None else 1 / (1 + np.exp(-_mapped(mlp.shared_gate, x)))
    return out + gate * _gated(mlp.shared, x)


def logits_of(
    shards: Sequence[DecoderWeights], rank: int, ids: Sequence[int], rotations: Sequence[Rotation]
) -> tuple[np.ndarray, float]:
    """This rank's, after each id, and the least gap in scores by which an expert was chosen."""
    own, margins = shards[rank], [math.inf]
    x = np.concatenate([_matrix(shard.embedding) for shard in shards])[ids] * own.embedding_scale
    for index, block in enumerate(own.blocks):
        normed, rotation = _normed(block.attention_norm, x), rotations[block.rotation]
        mixed = sum(_attention(s, s.blocks[index], normed, rotation) for s in shards)
        x = x + _normed(block.attention_output_norm, mixed)
        normed = _normed(block.mlp_norm, x)
        mixed = sum(_feed_forward(s.blocks[index].mlp, normed, margins) for s in shards)
        x = x + _normed(block.mlp_output_norm, mixed)
    logits, cap = _mapped(own.head, _normed(own.norm, x)), own.logit_cap
    return cap * np.tanh(logits / cap) if cap else logits, min(margins)
