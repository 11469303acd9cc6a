"""The linear layers, against one dense layer with the same weights."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import paddle

import vendor_layers
from vendor_layers import mpu
from vendor_layers.layers import PORTABLE
from vendor_layers.ops.declaration import TOLERANCES
from vendor_layers.tensors import dtype_name
from vendor_layers.testing.kit import reference
from vendor_layers.testing.kit.case_run import CaseRun, NotApplicable
from vendor_layers.testing.kit.layer_use import assign, build, check_intact, require_kernels, used

_WIDTH = 256  # each rank's features: the least that Ascend's fused kernels take
_HEAD = 128
# The fused collectives that a layer calls in forward and, for its input's gradient, in backward.
_FUSED = {
    "Linear": (None, None),
    "ColumnParallelLinear": (None, "matmul_all_reduce"),
    "RowParallelLinear": ("matmul_all_reduce", None),
    "ColumnSequenceParallelLinear": ("all_gather_matmul", "matmul_reduce_scatter"),
    "RowSequenceParallelLinear": ("matmul_reduce_scatter", "all_gather_matmul"),
}


def _split(case_run: CaseRun) -> tuple[int, np.ndarray, dict[str, Any]]:
    """The split dimension's size, the indices that this rank must hold, and the keywords."""
    degree, variant = case_run.degree if case_run.subject != "Linear" else 1, case_run.variant
    rank = case_run.rank if degree > 1 else 0

    def mine(size: int, unit: int = 1, offset: int = 0) -> np.ndarray:
        units = np.arange(size).reshape(-1, unit)
        return offset + np.array_split(units, degree)[rank].ravel()

    size = {"narrow": 5, "long": 5, "wide": 1100}.get(variant, _WIDTH) * degree
    if variant == "uneven_features":
        return size + _HEAD, mine(size + _HEAD, _HEAD), {"granularity": _HEAD}
    if variant == "fused_parts":
        indices = np.concatenate([mine(size), mine(8 * degree, offset=size)])
        return size + 8 * degree, indices, {"output_sizes": (size, 8 * degree)}
    if variant == "replicated_heads":  # two query heads for each rank, and one key head for all
        indices = np.concatenate([mine(size), size + np.arange(_HEAD)])
        options = {"output_sizes": (size, _HEAD), "granularity": _HEAD, "kv_heads": 1}
        return size + _HEAD, indices, options
    return size, mine(size), {}


def check_linear(case_run: CaseRun) -> None:
    name, variant, degree = case_run.subject, case_run.variant, case_run.degree
    is_row, is_column = name.startswith("Row"), name.startswith("Column")
    on_cpu = case_run.dispatcher.device == "cpu"
    if variant == "auto_cast" and on_cpu:
        raise NotApplicable("auto_cast does nothing on the CPU")
    if not issubclass(getattr(vendor_layers, name), PORTABLE[name]):
        require_kernels(case_run)
    size, mine, options = _split(case_run)
    # The plain weight is square on each rank, so that a transposed one is not merely refused.
    other = {"plain": _WIDTH, "narrow": 7, "long": 7, "wide": 1030}.get(variant, _WIDTH + 8)
    shape = (size, other) if is_row else (other, size)
    length = {"empty": 0, "uneven_sequence": 2 * degree + 1, "one_token": 1, "one_row": 1}
    length["long"] = 1100 * degree
    middle = {"no_bias": (), "one_row": (), "four_axes": (2, 3)}.get(variant, (2,))
    leading = (length.get(variant, 2 * degree), *middle)
    has_bias = variant != "no_bias"
    split_input, split_output = is_row and variant != "whole_input", variant != "gather_output"
    if name == "Linear":
        options["bias_attr"] = None if has_bias else False
    else:
        options["has_bias"] = has_bias
        options |= (
            {"input_is_parallel": split_input} if is_row else {"gather_output": not split_output}
        )
        options |= {"fuse_matmul_bias": True} if variant == "fused_bias" else {}
    stored = "float32" if variant == "auto_cast" else case_run.dtype
    layer = build(case_run, name, stored, *shape, **options)
    if variant == "fused_accumulation":
        layer.mp_fused_linear_param_grad_add = True

    x, weight = case_run.values(*leading, shape[0]), case_run.values(*shape, scale=shape[0] ** -0.5)
    bias, grad = case_run.values(shape[1]), case_run.values(*leading, shape[1])
    if variant == "nan":
        x[-1, 0, -1] = np.nan
    y, gradients = reference.linear(x, weight, bias if has_bias else None)
    # Ranks that share a head each contribute a gradient to it.
    sharers = np.ones(shape[1])
    if variant == "replicated_heads":
        sharers[-_HEAD:] = degree
    passes = 2 if variant in ("accumulated", "fused_accumulation") else 1
    dx, dweight, dbias = gradients(grad * sharers * passes)

    def of_input(values: np.ndarray) -> np.ndarray:
        if name == "ColumnSequenceParallelLinear":
            return case_run.share(values, 0)
        return values[..., mine] if split_input else values

    def of_output(values: np.ndarray) -> np.ndarray:
        if name == "RowSequenceParallelLinear":
            return case_run.share(values, 0)
        return values[..., mine] if is_column and split_output else values

    def of_parameter(values: np.ndarray) -> np.ndarray:
        if is_row:
            return values[mine] if values.ndim == 2 else values
        return values[..., mine]

    parameters = [(layer.weight, of_parameter(weight))]
    if has_bias:
        parameters.append((layer.bias, of_parameter(bias)))
        layer.bias.stop_gradient = variant == "frozen_bias"
    layer.weight.stop_gradient = variant == "frozen_weight"
    assign(parameters)
    given = case_run.tensor(of_input(x), variant != "frozen_input", stored)
    case_run.running = f"{case_run.running} on {stored}{list(given.shape)}"

    def forward(x: Any) -> Any:
        with _arithmetic(case_run):
            return mpu.checkpoint(layer, x) if variant == "recomputed" else layer(x)

    for _ in range(passes):
        out = used(case_run, forward, given, parameters)
        whole = name == "RowParallelLinear" or not split_output
        # Under auto_cast a float32 bias may widen the output again, as in Paddle's own layer.
        shown = out.astype(case_run.dtype) if variant == "auto_cast" else out
        case_run.compare("output", shown, of_output(y), replicated=whole)
        if variant == "inference":
            return
        if list(out.shape) == list(of_output(grad).shape):
            out.backward(case_run.tensor(of_output(grad), dtype=dtype_name(out.dtype)))

    if variant != "frozen_input":
        whole = name == "ColumnParallelLinear" or (is_row and not split_input)
        case_run.compare("input gradient", given.grad, of_input(dx), replicated=whole, dtype=stored)
    if variant != "frozen_weight":
        case_run.compare("weight gradient", layer.weight.grad, of_parameter(dweight), dtype=stored)
    elif layer.weight.grad is not None:
        case_run.problems.append("the frozen weight got a gradient")
    if has_bias and variant != "frozen_bias":
        case_run.compare("bias gradient", layer.bias.grad, of_parameter(dbias), dtype=stored)
    check_intact(case_run, parameters)
    if variant != "empty":
        there, back = _FUSED[name] if degree > 1 else (None, None)
        case_run.expect(*filter(None, (there, back if variant != "frozen_input" else None)))
        if variant != "frozen_weight":
            case_run.expect("matmul")


def _arithmetic(case_run: CaseRun) -> contextlib.AbstractContextManager[Any]:
    if case_run.variant == "auto_cast":
        return paddle.amp.auto_cast(dtype=case_run.dtype)
    if case_run.variant == "inference":
        return paddle.no_grad()
    if case_run.variant == "bfloat16_matmul":
        case_run.tolerance = TOLERANCES["bfloat16"]
        return vendor_layers.matmul_precision("bfloat16")
    return contextlib.nullcontext()
