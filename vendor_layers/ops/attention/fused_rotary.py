"""A decoder's self-attention, straight from its fused projection."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.distributed import Replicate, Shard

from vendor_layers.backend import AttentionOptions
from vendor_layers.core.layout import whole_number
from vendor_layers.errors import UsageError
from vendor_layers.ops import rotary
from vendor_layers.ops.arguments import zeros_from
from vendor_layers.ops.attention import operation, reference
from vendor_layers.ops.declaration import Axis, Choose, Draw, Family, Operation, Reference, Sample
from vendor_layers.ops.sharding import Strategy


def _check(
    qkv: Tensor, cos: Tensor, sin: Tensor, key_heads: int, mode: str, segment_ids: Tensor | None
) -> None:
    rotary.check(qkv, cos, sin, mode)
    shape, key_heads = qkv.shape, whole_number("key_heads", key_heads)
    if len(shape) != 4 or shape[2] % key_heads or shape[2] < 3 * key_heads:
        raise UsageError(
            "rotary_attention takes [batch, sequence, heads, width], with the query heads first "
            f"and then {key_heads} each of key and value heads, which must divide the query "
            f"heads. It got {list(shape)}."
        )
    if cos.shape != sin.shape or cos.shape[1:3] != [shape[1], 1]:
        raise UsageError(
            f"Both tables must be [batch or 1, {shape[1]}, 1, {shape[3]}], not {list(cos.shape)} "
            f"and {list(sin.shape)}. For others, call rotary_mul and then attention."
        )
    operation.check_segments(qkv, qkv, segment_ids)


def _strategies(
    ranks: int,
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    key_heads: int,
    rotary_mode: str = "half",
    segment_ids: Tensor | None = None,
    **_: Any,
) -> list[Strategy]:
    _check(qkv, cos, sin, key_heads, rotary_mode, segment_ids)
    tables = [Replicate() if cos.shape[0] == 1 else Shard(0)] * 2
    return [Strategy([Shard(0), *tables, *[Shard(0)] * (segment_ids is not None)], [Shard(0)])]


def causal_options(
    cos: Tensor, segment_ids: Tensor | None, window: int | None, scale: float | None
) -> AttentionOptions:
    """For sequences and heads of the sizes that this table has."""
    _, length, _, width = cos.shape
    options = AttentionOptions(length != 1, None, width**-0.5 if scale is None else float(scale))
    if segment_ids is None and window is None:
        return options
    rows = cos if segment_ids is None else segment_ids  # only the first two sizes count
    return operation.narrowed(rows, rows, rows, options, segment_ids, window)[2]


def _in_steps(
    qkv: Tensor, cos: Tensor, sin: Tensor, key_heads: int, mode: str, options: AttentionOptions
) -> Tensor:
    """Each step runs on the backend's kernel, if it has one."""
    heads = [qkv.shape[2] - 2 * key_heads, key_heads, key_heads]
    query, key, value = paddle.split(qkv, heads, axis=2)
    query, key = rotary.ROTARY(query, cos, sin, mode), rotary.ROTARY(key, cos, sin, mode)
    return operation.attend(query, key, value, options, False)


def _sized(draw: Draw, choose: Choose, batch: int, length: int, pairs: int) -> Sample:
    key_heads, group, rows = choose(2, 1), choose(2, 1, 3), choose(1, batch)
    starts = draw(batch, length) > 1.2
    arguments = {
        "qkv": draw(batch, length, key_heads * (group + 2), 2 * pairs),
        "cos": draw(rows, length, 1, 2 * pairs, scale=0.5),
        "sin": draw(rows, length, 1, 2 * pairs, scale=0.5),
        "key_heads": key_heads,
        "rotary_mode": choose("half", "interleave"),
        "segment_ids": choose(None, starts.cumsum(1), None),
        "window": choose(None, length // 2 + 1, None),
        "scale": choose(None, 0.5 * pairs**-0.5),
    }
    return Sample(arguments, constant=("cos", "sin"))


def _sample(variant: str, draw: Draw) -> Sample:
    is_other, length = variant == "every_option", 1 if variant == "one_token" else 70
    return _sized(draw, lambda *options: options[is_other], 2, length, 5 if is_other else 32)


def _reference(
    qkv: np.ndarray,
    cos: np.ndarray,
    sin: np.ndarray,
    key_heads: int,
    rotary_mode: str,
    segment_ids: np.ndarray | None,
    window: int | None,
    scale: float | None,
) -> Reference:
    both, of_rotation = rotary.ROTARY.reference(qkv[:, :, :-key_heads], cos, sin, rotary_mode)
    heads = both[:, :, :-key_heads], both[:, :, -key_heads:], qkv[:, :, -key_heads:]
    out, of_attention = reference.packed(*heads, True, None, scale, segment_ids, window)

    def gradients(grad: np.ndarray) -> tuple[np.ndarray, ...]:
        dquery, dkey, dvalue = of_attention(grad)
        dboth, dcos, dsin = of_rotation(np.concatenate([dquery, dkey], 2))
        return np.concatenate([dboth, dvalue], 2), dcos, dsin

    return out, gradients


def _elements(batch: int, length: int, pairs: int) -> int:
    return 4 * batch * length * (length + 6 * pairs)


_AXES = {"batch": Axis((2, 1), 65), "length": Axis((6, 2, 19), 257), "pairs": Axis((32, 4, 9), 129)}
ROTARY_ATTENTION = Operation(
    "rotary_attention",
    _in_steps,
    _strategies,
    ("one_token", "plain", "every_option"),  # the first hides no key, so it must hide no NaN
    _sample,
    _reference,
    family=Family(_AXES, _sized, _elements),
    may_round=True,
)


@ROTARY_ATTENTION.entry
def rotary_attention(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    key_heads: int,
    *,
    rotary_mode: str = "half",
    segment_ids: Tensor | None = None,
    window: int | None = None,
    scale: float | None = None,
) -> Tensor:
    """Causal `attention` among the heads of `qkv`, after `rotary_mul` of its queries and keys.

    Args:
        qkv: `[batch, sequence, heads, width]`. The query heads come first, and then `key_heads`
            of keys and as many of values.
        cos, sin: `[batch or 1, sequence, 1, width]`.
        segment_ids, window, scale: As for `attention`.
    """
    _check(qkv, cos, sin, key_heads, rotary_mode, segment_ids)
    operation.check_window(window, True)
    batch, length, heads, width = qkv.shape
    if 0 in qkv.shape:
        return zeros_from([batch, length, heads - 2 * key_heads, width], qkv, cos, sin)
    options = causal_options(cos, segment_ids, window, scale)
    return ROTARY_ATTENTION(qkv, cos, sin, int(key_heads), rotary_mode, options)
