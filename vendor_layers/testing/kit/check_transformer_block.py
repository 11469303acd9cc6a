"""A backend's `transformer_block`, against the references of the operations that it joins."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from paddle import Tensor

from vendor_layers import ops
from vendor_layers.backend import BlockOptions, BlockWeights
from vendor_layers.ops.attention.fused_rotary import causal_options
from vendor_layers.ops.declaration import TOLERANCES, Axis, Choose, Draw, Family, Reference, Sample
from vendor_layers.parallel.tensor.block_function import BlockFunction
from vendor_layers.parallel.tensor.matmuls import Matmuls
from vendor_layers.testing.kit.case_run import CaseRun, NotApplicable
from vendor_layers.testing.kit.cases import ROUNDED
from vendor_layers.testing.kit.examine import examine
from vendor_layers.testing.kit.subject import Subject

_AXES = {"length": Axis((32, 37), 200), "hidden": Axis((16, 7), 200), "inner": Axis((24, 5), 200)}
_LEAST_TOKENS = 32


def _sized(draw: Draw, choose: Choose, length: int, hidden: int, inner: int) -> Sample:
    batch = max(choose(1, 2), -(-_LEAST_TOKENS // length))
    key_heads, group, width = choose(1, 2), choose(2, 1, 3), choose(16, 10)
    mixed, rows = key_heads * group * width, choose(1, batch)

    def matrix(inputs: int, outputs: int) -> np.ndarray:
        return draw(inputs, outputs, scale=inputs**-0.5)

    arguments = {
        "x": draw(batch * length, hidden),
        "attention_norm": draw(hidden),
        "qkv": matrix(hidden, mixed + 2 * key_heads * width),
        "output": matrix(mixed, hidden),
        "mlp_norm": draw(hidden),
        "gate_up": matrix(hidden, 2 * inner),
        "down": matrix(inner, hidden),
        "cos": draw(rows, length, 1, width, scale=0.5),
        "sin": draw(rows, length, 1, width, scale=0.5),
        "epsilons": (0.25, 0.5),
        "key_heads": key_heads,
        "rotary_mode": choose("half", "interleave"),
        "segment_ids": choose(None, (draw(batch, length) > 1.2).cumsum(1), None),
        "window": choose(None, length // 2 + 1, None),
        "scale": choose(None, 0.2),
    }
    return Sample(arguments, constant=("cos", "sin"))


def _branch(
    x: np.ndarray, weights: Sequence[np.ndarray], epsilon: float, middle: Callable[..., Reference]
) -> Reference:
    """`x + middle(norm(x) @ first) @ second`"""
    norm, first, second = weights
    normed, of_norm = ops.declarations()["rms_norm"].reference(x, norm, epsilon)
    inner, of_middle = middle(normed @ first)
    rows = inner.reshape(len(x), -1)

    def gradients(grad: np.ndarray) -> tuple[np.ndarray, ...]:
        dwide = of_middle((grad @ second.T).reshape(inner.shape))[0].reshape(len(x), -1)
        dx, dnorm = of_norm(dwide @ first.T)
        return grad + dx, dnorm, normed.T @ dwide, rows.T @ grad

    return x + rows @ second, gradients


def _reference(x: np.ndarray, epsilons: Sequence[float], **others: Any) -> Reference:
    weights = [others.pop(name) for name in BlockWeights._fields]
    _, length, _, width = others["cos"].shape

    def attention(fused: np.ndarray) -> Reference:
        heads = fused.reshape(len(x) // length, length, -1, width)
        return ops.declarations()["rotary_attention"].reference(heads, **others)

    total, of_attention = _branch(x, weights[:3], epsilons[0], attention)
    out, of_mlp = _branch(total, weights[3:], epsilons[1], ops.declarations()["swiglu"].reference)

    def gradients(grad: np.ndarray) -> tuple[np.ndarray, ...]:
        dtotal, *of_later_weights = of_mlp(grad)
        return *of_attention(dtotal), *of_later_weights

    return out, gradients


def check_transformer_block(case_run: CaseRun) -> None:
    case_run.require_claimed()
    precision = "bfloat16" if case_run.variant == ROUNDED else "float32"
    if case_run.dispatcher.backend.precision_refusal(precision):
        raise NotApplicable(f'the backend has no matmul_precision("{precision}") here')

    def call(epsilons: Any, key_heads: int, rotary_mode: str, **given: Any) -> Tensor | None:
        names = "x", "cos", "sin", *BlockWeights._fields
        x, cos, sin, *weights = (
            given[name] if given[name].is_contiguous() else given[name].clone().contiguous()
            for name in names
        )
        attention = causal_options(cos, given["segment_ids"], given["window"], given["scale"])
        options = BlockOptions(epsilons, key_heads, rotary_mode, attention, precision)
        arguments = x, cos, sin, BlockWeights(*weights), options
        result = case_run.dispatcher.attempt(case_run.subject, *arguments)
        return result and BlockFunction(result, Matmuls(case_run.dispatcher))(x, *weights)

    def sample(variant: str, draw: Draw) -> Sample:
        return _sized(draw, lambda *options: options[variant == "every_option"], 70, 20, 37)

    tolerances = {"float32": TOLERANCES[precision]}
    family = Family(_AXES, _sized, lambda length, hidden, inner: (length + 32) * (hidden + inner))
    subject = Subject(
        case_run.subject, call, sample, _reference, family, ("plain",), (), tolerances
    )
    examine(case_run, subject)
