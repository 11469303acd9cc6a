"""The plug-in's single-device operators. It drops its kernels' status, so all limits are here."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers import ops, toolkit
from vendor_layers.backend import AttentionOptions, AttentionResult, Refusal, Unsupported
from vendor_layers.backends import adapters
from vendor_layers.backends.table import Operator, needs_gradient
from vendor_layers.tensors import Mapping, cast, contiguous, view

Vendors = Callable[..., Any]
_HALVES = ("float16", "bfloat16")
_FLOATS = (*_HALVES, "float32")
_ARGUMENTS_UNTIL_2024, _ARGUMENTS_SINCE_2025 = 10, 13
_CANN_WITH_PACKED_GRADIENT = 8
_COPIES = 8  # of each of the softmax's statistics
_ABOVE_ANY_SCORE = 1e38
_WINDOW = 65536  # the plug-in fixes it, and with any mask the kernel hides the keys beyond it


def _rms_norm(norm: Vendors, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    # The kernel gives y the dtype of gamma, and gives gamma a float32 gradient whatever it is.
    narrow, own = x.dtype, weight.dtype  # and not the tensors, which the mapping would keep
    gamma = Mapping(lambda w: view(cast(w, narrow)), lambda grad: view(cast(grad, own)))(weight)
    return norm(x, gamma, epsilon)[0]


def _rotary(rope: Vendors, x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
    return rope(x, cast(cos, x.dtype), cast(sin, x.dtype))


@functools.cache
def _argument_count(flash: Vendors) -> int:
    return len(inspect.signature(flash).parameters)


def refuse_signature(flash: Vendors) -> Refusal | None:
    count = _argument_count(flash)
    if count in (_ARGUMENTS_UNTIL_2024, _ARGUMENTS_SINCE_2025):
        return None
    return Refusal(
        f"flash_attention_npu takes {count} arguments, and the known forms take 10 or 13",
        "Install a plug-in from 3.0 to 3.3.",
    )


def _flash(
    flash: Vendors,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    causal: bool,
    mask: Tensor | None,
    scale: float,
) -> tuple[Sequence[Tensor], Tensor | None]:
    """The operator's outputs, and which queries see a key. It lets the others see all."""
    (batch, queries, heads, _), keys = query.shape, key.shape[1]
    # The kernel's own causal mode discards the mask, and is square.
    own_causal = causal and mask is None and queries == keys
    hidden = sees_any = None
    if mask is not None or (causal and not own_causal):
        visible = adapters.visible_keys(queries, keys, causal, mask)
        if visible.shape[1] > 1:
            visible = visible.expand([batch, heads, queries, keys])
        sees_any = visible.any(-1, keepdim=True)
        hidden = ~visible & sees_any
    inputs = adapters.rescaled(query, scale), key, value, None, hidden
    # dropout, causal, return_softmax, is_test, is_triangle_upper_mask
    flags = 0.0, own_causal, False, False, False
    if _argument_count(flash) == _ARGUMENTS_SINCE_2025:
        return flash(*inputs, None, None, *flags, False), sees_any
    return flash(*inputs, *flags), sees_any


def _attention(flash: Vendors, *arguments: Any) -> Tensor:
    (out, *_), sees_any = _flash(flash, *arguments)
    return out if sees_any is None else adapters.zero_where_blind(out, sees_any)


def _block(
    flash: Vendors, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
) -> AttentionResult:
    given = options.causal, options.mask, options.scale
    (out, peak, total, *_), sees_any = _flash(flash, query, key, value, *given)
    found = AttentionResult(out, *(x[..., :1].transpose([0, 2, 1, 3]) for x in (peak, total)))
    return found if sees_any is None else adapters.nothing_where_blind(found, sees_any)


def _block_gradients(
    flash: Vendors,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: AttentionOptions,
    whole: AttentionResult,
    grad: Tensor,
) -> Sequence[Tensor]:
    """Paddle lets only autograd call a plug-in's gradient, which reads the forward's own outputs.
    So forward runs again, and the whole sequence's values are written over those."""
    leaves = [contiguous(x).detach() for x in (query, key, value)]
    for x in leaves:
        x.stop_gradient = False
    with paddle.enable_grad():
        given = options.causal, options.mask, options.scale
        outputs, sees_any = _flash(flash, leaves[0], leaves[1], leaves[2], *given)
    peak, total = (x.transpose([0, 2, 1, 3]) for x in (whole.peak, whole.total))
    if sees_any is not None:  # so that the keys which a blind query was shown get no weight
        peak = paddle.where(
            sees_any.expand(peak.shape), peak, paddle.full_like(peak, _ABOVE_ANY_SCORE)
        )
    statistics = (x.tile([1, 1, 1, _COPIES]) for x in (peak, total))
    for output, values in zip(outputs, (whole.out, *statistics), strict=False):
        output.detach().copy_(contiguous(values), False)
    paddle.autograd.backward([outputs[0]], [contiguous(grad)])
    return [x.grad for x in leaves]


def refuse_packing(flash: Vendors, chip: str, cann: str) -> Refusal | None:
    """Why the variable-length form must not be called, although the plain one may."""
    if _argument_count(flash) != _ARGUMENTS_SINCE_2025:
        return Unsupported("this flash_attention_npu has no is_varlen", "Upgrade the plug-in.")
    if cann.partition(".")[0] in map(str, range(_CANN_WITH_PACKED_GRADIENT)):
        reason = f"the plug-in was built for CANN {cann}, where its gradient ignores documents"
        return Unsupported(reason, "Install a plug-in that was built for CANN 8.")
    if chip == "950":
        return Unsupported("not every CANN release lists the variable-length kernel for chip 950")
    return None


def _packed_attention(
    flash: Vendors, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
) -> Tensor:
    if options.documents is None:  # the kernel's window is fixed, so it takes this one in pieces
        return ops.declarations()["packed_attention"].portable(query, key, value, options)
    ends = paddle.to_tensor(options.documents.offsets[1:], "int32")
    hidden = None
    if options.window is not None:  # all documents share one mask, of the longest one's size
        places = paddle.arange(options.documents.longest)
        rows = places.unsqueeze(1)
        hidden = (places > rows) | (places <= rows - options.window)
    tokens = (
        x.reshape([-1, *x.shape[2:]]) for x in (adapters.rescaled(query, options.scale), key, value)
    )
    # dropout, causal, return_softmax, is_test, is_triangle_upper_mask, is_varlen
    flags = 0.0, options.causal and hidden is None, False, False, hidden is not None, True
    return flash(*tokens, None, hidden, ends, ends, *flags)[0].reshape(query.shape)


def _has_no_float_mask(
    query: Tensor, key: Tensor, value: Tensor, causal: bool, mask: Tensor | None, scale: float
) -> bool:
    return mask is None or mask.dtype == paddle.bool


def _fits_window(
    query: Tensor, key: Tensor, value: Tensor, causal: bool, mask: Tensor | None, scale: float
) -> bool:
    return (mask is None and not causal) or max(query.shape[1], key.shape[1]) <= _WINDOW


def _for_documents(holds: Callable[[Any], bool]) -> Callable[..., bool]:
    return lambda query, key, value, options: options.documents is None or holds(options)


def _compiles_just_in_time() -> bool:
    """As the plug-in reads its flag: by the first letter, and on if unset or empty."""
    return (toolkit.env_lower("FLAGS_npu_jit_compile") or "1")[0] in "ty1"


_ROTARY_LIMITS: dict[str, Callable[..., bool]] = {
    **adapters.HALF_ROTATION,
    "a head width below 896 that is a multiple of 64": lambda x, *_: (
        x.shape[3] in range(0, 896, 64)
    ),
    "a head width of 128, unless FLAGS_npu_jit_compile=0": lambda x, *_: (
        x.shape[3] == 128 or not _compiles_just_in_time()
    ),
    "a batch and heads below 1,000": lambda x, *_: max(x.shape[0], x.shape[2]) < 1000,
    "batch times heads of at most 1,024 for its gradient": lambda x, *_: (
        x.shape[0] * x.shape[2] <= 1024 or not needs_gradient(x)
    ),
}
_HEAD_LIMITS: dict[str, Callable[..., bool]] = {
    "at most 256 heads": lambda query, *_: query.shape[2] <= 256,
    "a head width of at most 768": lambda query, *_: query.shape[3] <= 768,
}
_ATTENTION_LIMITS: dict[str, Callable[..., bool]] = {
    **adapters.EQUAL_WIDTHS,
    **adapters.SAFE_SCALE,
    "a boolean mask or none": _has_no_float_mask,
    **_HEAD_LIMITS,
    "a batch of at most 2,000,000": lambda query, *_: query.shape[0] <= 2_000_000,
    "at most 1,000,000 tokens": lambda query, key, *_: max(query.shape[1], key.shape[1]) <= 10**6,
    "at most 65,536 tokens if it is causal or has a mask": _fits_window,
}
_PACKED_LIMITS: dict[str, Callable[..., bool]] = {
    **adapters.EQUAL_WIDTHS,
    **_HEAD_LIMITS,
    "documents without a mask": _for_documents(lambda options: options.mask is None),
    "at most 2,000 documents": _for_documents(
        lambda options: len(options.documents.lengths) <= 2000
    ),
    "at most 1,000,000 tokens in all rows": lambda query, *_: (
        query.shape[0] * query.shape[1] <= 10**6
    ),
    "causal documents of at most 65,536 tokens": _for_documents(
        lambda options: not options.causal or options.documents.longest <= _WINDOW
    ),
    adapters.NO_OVERFLOW: lambda query, k, v, options: adapters.can_rescale(query, options.scale),
}


def _for_a_block(holds: Callable[..., bool]) -> Callable[..., bool]:
    return lambda q, k, v, options, *_: holds(q, k, v, options.causal, options.mask, options.scale)


_BLOCK_LIMITS: dict[str, Callable[..., bool]] = {
    "documents and windows in pieces": lambda q, k, v, options, *_: not options.is_packed,
    "a dropout of 0, since the plug-in would apply it in backward only": (
        lambda q, k, v, options, *_: not options.dropout
    ),
    **{need: _for_a_block(holds) for need, holds in _ATTENTION_LIMITS.items()},
}
OPERATORS = {
    "rms_norm": Operator("rms_norm_npu", _rms_norm, _FLOATS, 2),
    "rotary_mul": Operator("fused_rope", _rotary, _FLOATS, 1, _ROTARY_LIMITS),
    "attention": Operator("flash_attention_npu", _attention, _HALVES, 3, _ATTENTION_LIMITS),
    "attention_block": Operator("flash_attention_npu", _block, _HALVES, 3, _BLOCK_LIMITS),
    "attention_block_gradients": Operator(
        "flash_attention_npu", _block_gradients, _HALVES, 3, _BLOCK_LIMITS
    ),
    "packed_attention": Operator(
        "flash_attention_npu", _packed_attention, _HALVES, 3, _PACKED_LIMITS
    ),
}
