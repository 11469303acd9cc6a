"""The layers, against one dense layer with the same weights."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
from paddle import nn

import vendor_layers
from vendor_layers import mpu
from vendor_layers.layers import PORTABLE
from vendor_layers.paddle_internals.operators import kernel_dtypes
from vendor_layers.testing.kit import reference
from vendor_layers.testing.kit.trial import TOLERANCES, NotApplicable, Trial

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


@contextlib.contextmanager
def _default_dtype(dtype: str) -> Iterator[None]:
    previous = paddle.get_default_dtype()
    paddle.set_default_dtype(dtype)
    try:
        yield
    finally:
        paddle.set_default_dtype(previous)


def _build(name: str, dtype: str, *sizes: int, **options: Any) -> Any:
    with _default_dtype(dtype):
        return getattr(vendor_layers, name)(*sizes, nn.initializer.Constant(0.0), **options)


def _require_kernels(trial: Trial) -> None:
    """A vendor's own code is not ours to widen where Paddle lacks a dtype."""
    device = trial.selection.device
    if device == "cpu" and trial.dtype not in kernel_dtypes("matmul", device):
        raise NotApplicable(f"Paddle has no {trial.dtype} matmul on the CPU for the vendor's code")


def _assign(trial: Trial, parameter: Any, values: np.ndarray, dtype: str) -> None:
    with paddle.no_grad():
        parameter.copy_(trial.tensor(values, dtype=dtype).contiguous(), False)


def _split(trial: Trial) -> tuple[int, np.ndarray, dict[str, Any]]:
    """The split dimension's size, the indices that this rank must hold, and the keywords."""
    degree, variant = trial.degree if trial.subject != "Linear" else 1, trial.variant
    rank = trial.rank if degree > 1 else 0

    def mine(size: int, unit: int = 1, offset: int = 0) -> np.ndarray:
        units = np.arange(size).reshape(-1, unit)
        return offset + np.array_split(units, degree)[rank].ravel()

    size = (5 if variant == "narrow" else _WIDTH) * degree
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


def check_linear(trial: Trial) -> None:
    name, variant, degree = trial.subject, trial.variant, trial.degree
    is_row, is_column = name.startswith("Row"), name.startswith("Column")
    on_cpu = trial.selection.device == "cpu"
    if variant == "auto_cast" and on_cpu:
        raise NotApplicable("auto_cast does nothing on the CPU")
    if not issubclass(getattr(vendor_layers, name), PORTABLE[name]):
        _require_kernels(trial)
    size, mine, options = _split(trial)
    # The plain weight is square on each rank, so that a transposed one is not merely refused.
    other = {"plain": _WIDTH, "narrow": 7}.get(variant, _WIDTH + 8)
    shape = (size, other) if is_row else (other, size)
    length = {"empty": 0, "uneven_sequence": 2 * degree + 1, "one_token": 1, "one_row": 1}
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
    stored = "float32" if variant == "auto_cast" else trial.dtype
    layer = _build(name, stored, *shape, **options)

    x, weight = trial.values(*leading, shape[0]), trial.values(*shape, scale=shape[0] ** -0.5)
    bias, grad = trial.values(shape[1]), trial.values(*leading, shape[1])
    y, gradients = reference.linear(x, weight, bias if has_bias else None)
    # Ranks that share a head each contribute a gradient to it.
    sharers = np.ones(shape[1])
    if variant == "replicated_heads":
        sharers[-_HEAD:] = degree
    passes = 2 if variant == "accumulated" else 1
    dx, dweight, dbias = gradients(grad * sharers * passes)

    def of_input(values: np.ndarray) -> np.ndarray:
        if name == "ColumnSequenceParallelLinear":
            return trial.share(values, 0)
        return values[..., mine] if split_input else values

    def of_output(values: np.ndarray) -> np.ndarray:
        if name == "RowSequenceParallelLinear":
            return trial.share(values, 0)
        return values[..., mine] if is_column and split_output else values

    def of_parameter(values: np.ndarray) -> np.ndarray:
        if is_row:
            return values[mine] if values.ndim == 2 else values
        return values[..., mine]

    _assign(trial, layer.weight, of_parameter(weight), stored)
    if has_bias:
        _assign(trial, layer.bias, of_parameter(bias), stored)
    layer.weight.stop_gradient = variant == "frozen_weight"
    given = trial.tensor(of_input(x), variant != "frozen_input", stored)
    for _ in range(passes):
        with _arithmetic(trial):
            out = mpu.checkpoint(layer, given) if variant == "recomputed" else layer(given)
        whole = name == "RowParallelLinear" or not split_output
        # Under auto_cast a float32 bias may widen the output again, as in Paddle's own layer.
        shown = out.astype(trial.dtype) if variant == "auto_cast" else out
        trial.compare("output", shown, of_output(y), replicated=whole)
        if list(out.shape) == list(of_output(grad).shape):
            out.backward(trial.tensor(of_output(grad)).astype(out.dtype))

    if variant != "frozen_input":
        whole = name == "ColumnParallelLinear" or (is_row and not split_input)
        trial.compare("input gradient", given.grad, of_input(dx), replicated=whole, dtype=stored)
    if variant != "frozen_weight":
        trial.compare("weight gradient", layer.weight.grad, of_parameter(dweight), dtype=stored)
    elif layer.weight.grad is not None:
        trial.problems.append("the frozen weight got a gradient")
    if has_bias:
        trial.compare("bias gradient", layer.bias.grad, of_parameter(dbias), dtype=stored)
    if variant != "empty":
        forward, backward = _FUSED[name] if degree > 1 else (None, None)
        trial.expect(*filter(None, (forward, backward if variant != "frozen_input" else None)))
        if variant != "frozen_weight":
            trial.expect("matmul")


def _arithmetic(trial: Trial) -> contextlib.AbstractContextManager[Any]:
    if trial.variant == "auto_cast":
        return paddle.amp.auto_cast(dtype=trial.dtype)
    if trial.variant == "bfloat16_matmul":
        trial.tolerance = TOLERANCES["bfloat16"]
        return vendor_layers.matmul_precision("bfloat16")
    return contextlib.nullcontext()


def _vocabulary(trial: Trial) -> int:
    return 8 * trial.degree + (trial.variant == "uneven")


def _ids(count: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(count).integers(0, count, shape)


def _embedding(trial: Trial, table: np.ndarray) -> Any:
    layer = _build("VocabParallelEmbedding", trial.dtype, *table.shape)
    _assign(trial, layer.weight, trial.share(table, 0), trial.dtype)
    return layer


def check_embedding(trial: Trial) -> None:
    table = trial.values(_vocabulary(trial), 6)
    ids, grad = _ids(len(table), 3, 7), trial.values(3, 7, 6)
    ids[0, :2] = 0, len(table) - 1
    layer = _embedding(trial, table)
    y, gradients = reference.take_rows(table, ids)
    out = layer(paddle.to_tensor(ids))
    trial.compare("output", out, y, replicated=True)
    out.backward(trial.tensor(grad))
    trial.compare("weight gradient", layer.weight.grad, trial.share(gradients(grad)[0], 0))


def check_loss(trial: Trial) -> None:
    size, smoothing = 5 * _vocabulary(trial), 0.1 * (trial.variant == "smoothed")
    logits = trial.values(3, 4, size, scale=1000.0 if trial.variant == "large" else 3.0)
    target, grad = _ids(size, 3, 4), trial.values(3, 4)
    target[0, :3] = 0, size - 1, -100
    y, gradients = reference.cross_entropy(logits, target, smoothing)
    given = trial.tensor(trial.share(logits, -1), trained=True)
    layer = vendor_layers.ParallelCrossEntropy(label_smoothing=smoothing)
    out = layer(given, paddle.to_tensor(target))
    dtype = "float64" if trial.dtype == "float64" else "float32"
    trial.compare("loss", out, y[..., None], replicated=True, dtype=dtype)
    out.backward(trial.tensor(grad[..., None], dtype=dtype))
    trial.compare("logit gradient", given.grad, trial.share(gradients(grad)[0], -1))
    trial.expect("cross_entropy_terms")


def check_parallel_matmul(trial: Trial) -> None:
    if isinstance(trial.selection.implementations["parallel_matmul"], str):
        _require_kernels(trial)
    table = trial.values(_vocabulary(trial), _WIDTH, scale=_WIDTH**-0.5)
    x, grad = (
        trial.values(2 * trial.degree, 2, _WIDTH),
        trial.values(2 * trial.degree, 2, len(table)),
    )
    y, gradients = reference.linear(x, table.T, None)
    dx, dweight, _ = gradients(grad)
    input_axis = 0 if trial.variant == "sequence_parallel" else None
    output_axis = None if trial.variant == "gathered" else -1
    weight = _embedding(trial, table).weight
    given = trial.tensor(trial.share(x, input_axis), trained=True)
    out = mpu.parallel_matmul(
        given, weight, True, output_axis is not None, sequence_parallel=input_axis == 0
    )
    trial.compare("output", out, trial.share(y, output_axis), replicated=output_axis is None)
    out.backward(trial.tensor(trial.share(grad, output_axis)))
    trial.compare("input gradient", given.grad, trial.share(dx, input_axis))
    trial.compare("weight gradient", weight.grad, trial.share(dweight.T, 0))
    trial.expect("parallel_matmul")
