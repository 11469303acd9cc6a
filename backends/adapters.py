"""What it takes to fit our operations to the operators that several vendors have alike."""

from __future__ import annotations

import math
from collections.abc import Callable

import paddle
from paddle import Tensor

from vendor_layers.backend import AttentionResult
from vendor_layers.tensors import cast
from vendor_layers.toolkit import causal_visibility


def _has_shared_tables(x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> bool:
    return x.ndim == 4 and list(cos.shape) == list(sin.shape) == [1, x.shape[1], 1, x.shape[3]]


HALF_ROTATION: dict[str, Callable[..., bool]] = {
    "half rotation": lambda x, cos, sin, mode: mode == "half",
    "[B, S, N, D] with [1, S, 1, D] tables": _has_shared_tables,
}
EQUAL_WIDTHS: dict[str, Callable[..., bool]] = {
    "values as wide as the keys": lambda query, key, value, *_: value.shape[3] == key.shape[3],
}
NO_OVERFLOW = "bfloat16 for a scale above width ** -0.5, which could overflow"
SAFE_SCALE: dict[str, Callable[..., bool]] = {
    NO_OVERFLOW: lambda query, key, value, causal, mask, scale: can_rescale(query, scale),
}


def can_rescale(query: Tensor, scale: float) -> bool:
    """Whether `rescaled` keeps every finite query finite."""
    return query.dtype != paddle.float16 or abs(scale) * query.shape[3] ** 0.5 <= 1 + 1e-9


def rescaled(query: Tensor, scale: float) -> Tensor:
    """For an attention whose scale is fixed at `width ** -0.5`."""
    factor = scale * query.shape[3] ** 0.5
    return query if math.isclose(factor, 1) else cast(query.astype("float32") * factor, query.dtype)


def all_or_none_trained(*inputs: Tensor) -> list[Tensor]:
    """For a gradient kernel that writes every input's gradient, even one that has no memory."""
    if not paddle.is_grad_enabled() or all(x.stop_gradient for x in inputs):
        return list(inputs)
    leaves = [x.detach() if x.stop_gradient else x for x in inputs]
    for x in leaves:
        x.stop_gradient = False
    return leaves


def visible_keys(queries: int, keys: int, causal: bool, mask: Tensor | None) -> Tensor:
    """`[batch or 1, heads or 1, queries, keys]`, True where `causal` and a bool `mask` allow."""
    visible = causal_visibility(queries, keys) if causal else paddle.ones([queries, keys], "bool")
    visible = visible.unsqueeze([0, 1])
    return visible if mask is None else mask & visible


def zero_where_blind(out: Tensor, sees_any: Tensor) -> Tensor:
    """No vendor says what a blind query gives. `sees_any` is `[batch, heads, queries, 1]`."""
    return paddle.where(by_token(sees_any).expand(out.shape), out, paddle.zeros_like(out))


def by_token(flags: Tensor) -> Tensor:
    """From `[batch, heads, queries, 1]` to `[batch, queries, heads, 1]`."""
    return flags.astype("float32").transpose([0, 2, 1, 3]) > 0  # Ascend cannot transpose bools


def nothing_where_blind(found: AttentionResult, sees_any: Tensor) -> AttentionResult:
    """As `zero_where_blind`, for a block."""
    out, total = (zero_where_blind(x, sees_any) for x in (found.out, found.total))
    keep, peak = by_token(sees_any).expand(total.shape), found.peak
    return AttentionResult(out, paddle.where(keep, peak, paddle.full_like(peak, -math.inf)), total)
