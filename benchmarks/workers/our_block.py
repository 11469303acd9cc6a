"""The decoder's MLP and block at two ranks, forward and backward, and their bare matmuls."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence

import numpy as np
import paddle
from decoder_block import new_block, tables_for
from timing import HIDDEN, TOKENS, best_seconds

from vendor_layers import explain, matmul_precision, mpu
from vendor_layers.backends.cpu.libraries import load_onednn


def step(layer: paddle.nn.Layer, precision: str, *tables: paddle.Tensor) -> Callable[[], None]:
    reducer = mpu.GradientReducer(layer)
    values, grad = paddle.randn([TOKENS // 2, HIDDEN]), paddle.randn([TOKENS // 2, HIDDEN])

    def run() -> None:
        x = values.detach()
        x.stop_gradient = False
        with matmul_precision(precision):
            out = layer(x, *tables)
            (out[0] if tables else out).backward(grad)
        reducer.finish()
        layer.clear_gradients(set_to_zero=False)

    return run


def bare_matmuls(layer: paddle.nn.Layer) -> Callable[[], None]:
    """This rank's three products for each weight, straight on oneDNN, into existing memory."""
    gemm, calls = load_onednn().gemm, []

    def add(
        letters: Sequence[bytes], a: np.ndarray, b: np.ndarray, inner: int, like: np.ndarray
    ) -> None:
        out = np.ones_like(like)
        operands = a.ctypes.data, a.shape[1], b.ctypes.data, b.shape[1]
        arguments = *letters, *out.shape, inner, 1.0, *operands, 0.0, out.ctypes.data, out.shape[1]
        calls.append((functools.partial(gemm, *arguments), (a, b, out)))

    for rows, columns in (p.shape for p in layer.parameters() if p.ndim == 2):
        shapes = (TOKENS, rows), (rows, columns), (TOKENS, columns)
        x, weight, grad = (paddle.randn(shape).numpy() for shape in shapes)
        add((b"N", b"N"), x, weight, rows, grad)
        add((b"N", b"T"), grad, weight, columns, x)
        add((b"T", b"N"), x, grad, TOKENS, weight)

    def run() -> None:
        for call, _ in calls:
            call()

    return run


def main() -> None:
    mpu.initialize_model_parallel(2)
    block = functools.partial(new_block, sequence_parallel=True)
    tables, one = tables_for(TOKENS), paddle.ones([1])
    functions = {
        "mlp": step(block().mlp, "float32"),
        "mlp matmuls": bare_matmuls(block().mlp),
        "block": step(block(), "float32", *tables),
        "block bfloat16": step(block(), "bfloat16", *tables),
        "block matmuls": bare_matmuls(block()),
    }
    barrier = functools.partial(mpu.reduce_from_tensor_model_parallel_region, one)
    times = best_seconds(functions, 10, together=barrier)
    fallbacks = [entry["reason"] for entry in explain().to_dict()["fallbacks"]]
    print(json.dumps(times | {"fallbacks": fallbacks}))


if __name__ == "__main__":
    main()
