"""The fused operations: values and every gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from vendor_layers import ops
from vendor_layers.comm.base import dtype_name
from vendor_layers.testing.kit import reference
from vendor_layers.testing.kit.trial import Trial


def _differentiate(
    trial: Trial,
    operation: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    expected: reference.Reference,
) -> None:
    y, gradients = expected
    out, grad = operation(*inputs), trial.values(*y.shape)
    trial.compare("output", out, y)
    if list(out.shape) == list(y.shape):
        out.backward(trial.tensor(grad).astype(out.dtype))
    for index, (x, wanted) in enumerate(zip(inputs, gradients(grad), strict=False)):
        if not x.stop_gradient:
            trial.compare(f"gradient of input {index}", x.grad, wanted, dtype=dtype_name(x.dtype))
    if y.size:
        trial.expect(trial.subject)


def _trained(trial: Trial, *arrays: np.ndarray) -> list[Tensor]:
    return [trial.tensor(array, trained=True) for array in arrays]


def _norm_inputs(trial: Trial) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    sizes = {"odd_width": (37,), "two_axes": (3, 16)}.get(trial.variant, (64,))
    # Large enough that a square overflows the dtype, if it is float16.
    scale = 2000.0 if trial.variant == "large" else 1.0
    shape = (0 if trial.variant == "empty" else 35, 2, *sizes)
    return (
        trial.values(*shape, scale=scale),
        trial.values(*shape, scale=scale),
        trial.values(*sizes),
    )


def check_rms_norm(trial: Trial) -> None:
    x, _, weight = _norm_inputs(trial)
    wide = trial.variant == "float32_weight" and trial.dtype != "float64"
    inputs = trial.tensor(x, True), trial.tensor(weight, True, "float32" if wide else "")
    expected = reference.rms_norm(x, weight, 1e-2)
    _differentiate(trial, partial(ops.rms_norm, epsilon=1e-2), inputs, expected)


def check_add_rms_norm(trial: Trial) -> None:
    x1, x2, weight = _norm_inputs(trial)
    y, gradients = reference.rms_norm(x1 + x2, weight, 1e-2)
    inputs = _trained(trial, x1, x2, weight)
    out, rstd, total = ops.add_rms_norm(inputs[0], inputs[1], inputs[2], 1e-2)
    trial.compare("output", out, y)
    trial.compare("sum", total, x1 + x2)
    dtype = "float64" if trial.dtype == "float64" else "float32"
    trial.compare("rstd", rstd, reference.reciprocal_rms(x1 + x2, weight.ndim, 1e-2), dtype=dtype)
    dy, dtotal = trial.values(*y.shape), trial.values(*y.shape)
    paddle.autograd.backward([out, total], [trial.tensor(dy), trial.tensor(dtotal)])
    dx, dweight = gradients(dy)
    for index, wanted in enumerate((dx + dtotal, dx + dtotal, dweight)):
        trial.compare(f"gradient of input {index}", inputs[index].grad, wanted)
    if y.size:
        trial.expect("add_rms_norm")


def check_rotary_mul(trial: Trial) -> None:
    shape, table = {
        "bnsd": ((2, 3, 5, 18), (2, 1, 5, 18)),
        "sbnd": ((5, 2, 3, 64), (5, 1, 1, 64)),
        "tnd": ((5, 3, 64), (5, 1, 64)),
    }.get(trial.variant, ((2, 5, 3, 64), (1, 5, 1, 64)))
    mode = "interleave" if trial.variant == "interleave" else "half"
    x, cos, sin = trial.values(*shape), trial.values(*table), trial.values(*table)
    trains = trial.variant in ("trained_tables", "interleave", "bnsd", "sbnd")
    inputs = trial.tensor(x, True), trial.tensor(cos, trains), trial.tensor(sin, trains)
    expected = reference.rotary_mul(x, cos, sin, mode)
    _differentiate(trial, partial(ops.rotary_mul, rotary_mode=mode), inputs, expected)


def check_swiglu(trial: Trial) -> None:
    shape = {"odd_width": (5, 37), "empty": (0, 8)}.get(trial.variant, (5, 2, 48))
    gate = trial.values(*shape, scale=1000.0 if trial.variant == "large" else 3.0)
    up = trial.values(*shape)
    y, gradients = reference.swiglu(gate, up)
    if trial.variant == "one_input":
        joined = _trained(trial, np.concatenate([gate, up], -1))
        _differentiate(
            trial, ops.swiglu, joined, (y, lambda g: (np.concatenate(gradients(g), -1),))
        )
    else:
        _differentiate(trial, ops.swiglu, _trained(trial, gate, up), (y, gradients))


def check_attention(trial: Trial) -> None:
    variant, keys = trial.variant, 70  # more than one block of the CPU kernel
    queries = {"decoding": 3, "one_query": 1}.get(variant, keys)
    width = 20 if variant == "odd_width" else 64
    key_heads = 4 if variant in ("plain", "causal") else 2
    query, key = trial.values(2, queries, 4, width), trial.values(2, keys, key_heads, width)
    value = trial.values(2, keys, key_heads, width)
    mask: Any = None
    if variant in ("boolean_mask", "blind_query"):
        mask = (trial.values(2, 1, queries, keys) > -0.5) | np.eye(keys, dtype=bool)
        mask[0, 0, 5] = variant != "blind_query"
    elif variant == "additive_mask":
        mask = np.where(np.tri(keys, dtype=bool), trial.values(queries, keys), -np.inf)
    elif variant == "large":  # scores whose exponentials overflow unless the peak is taken out
        mask = np.full((1, keys), 96.0)
    causal = variant not in ("plain", "additive_mask", "blind_query")
    scale = 0.25 if variant == "scaled" else None
    expected = reference.attention(query, key, value, causal, mask, scale)
    if mask is not None:
        mask = paddle.to_tensor(mask) if mask.dtype == bool else trial.tensor(mask)

    def attend(*tensors: Tensor) -> Tensor:
        return ops.attention(*tensors, causal=causal, mask=mask, scale=scale)

    inputs = _trained(trial, query, key, value)
    with paddle.no_grad():
        trial.compare("output without gradients", attend(*inputs), expected[0])
    _differentiate(trial, attend, inputs, expected)


def _routing(experts_each: int) -> tuple[np.ndarray, np.ndarray]:
    """Nine tokens' expert ids, and the slots in the order of their experts."""
    ids = np.random.default_rng(0).integers(0, 4, (9, experts_each))
    return ids, np.argsort(ids.ravel(), kind="stable")


def check_moe_token_permute(trial: Trial) -> None:
    experts_each = 1 if trial.variant == "one_expert" else 3
    ids, order = _routing(experts_each)
    limit = {"keep_first": 20, "drop_last": -4}.get(trial.variant)
    tokens, indices = trial.values(9, 21), paddle.to_tensor(ids.squeeze())

    def permute(x: Tensor) -> Tensor:
        rows, sorted_indices = ops.moe_token_permute(x, indices, limit)
        trial.compare("sorted_indices", sorted_indices, np.argsort(order), dtype="int32")
        return rows

    expected = reference.take_rows(tokens, order[:limit] // experts_each)
    _differentiate(trial, permute, _trained(trial, tokens), expected)


def check_moe_token_unpermute(trial: Trial) -> None:
    slots = np.argsort(_routing(3)[1])
    rows = trial.values(20 if trial.variant == "dropped" else 27, 21)
    weighted = trial.variant != "no_probs"
    probs = trial.values(9, 3) * (np.arange(3) < 2) if weighted else np.ones((27, 1))
    sorted_indices = paddle.to_tensor(slots, "int32")
    _differentiate(
        trial,
        lambda x, weights=None: ops.moe_token_unpermute(x, sorted_indices, weights),
        _trained(trial, rows, *[probs] * weighted),
        reference.moe_token_unpermute(rows, slots, probs),
    )
