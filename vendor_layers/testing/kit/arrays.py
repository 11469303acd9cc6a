"""Test values, and their way to the device and back. Every cast happens on the host."""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np
from paddle import Tensor

from vendor_layers.ops.declaration import Draw

_POOL_SIZE = 1_000_003  # a prime, so that its repeats line up with no chunk or row


class Format(NamedTuple):
    step: float  # between 1 and the next value
    least: float  # above zero
    most: float


FORMATS = {
    "float64": Format(2.0**-52, 2.0**-1022, np.finfo("float64").max.item()),
    "float32": Format(2.0**-23, 2.0**-126, np.finfo("float32").max.item()),
    "float16": Format(2.0**-10, 2.0**-24, 65504.0),
    "bfloat16": Format(2.0**-7, 2.0**-126, 3.38e38),
}


def is_floating(value: object) -> TypeGuard[np.ndarray]:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def at_least_float32(dtype: str) -> str:
    return "float64" if dtype == "float64" else "float32"


def stored(values: np.ndarray, dtype: str) -> np.ndarray:
    """A copy as Paddle holds it. NumPy has no bfloat16, so that is its bits in uint16."""
    if dtype != "bfloat16":
        return np.array(values, dtype, order="C")
    bits = np.array(values, np.float32, order="C").view(np.uint32)
    return np.asarray((bits + np.uint32(0x8000)) >> np.uint32(16)).astype(np.uint16)


def exact(held: np.ndarray) -> np.ndarray:
    """What `stored` or `Tensor.numpy` gave, with floats in float64. Integers stay as they are."""
    if held.dtype == np.uint16:
        held = np.asarray(held.astype(np.uint32) << np.uint32(16)).view(np.float32)
    return held.astype(np.float64) if is_floating(held) else held


def rounded(values: np.ndarray, dtype: str) -> np.ndarray:
    """The nearest values that `dtype` holds."""
    return exact(stored(values, dtype))


def rounded_to_tf32(values: np.ndarray) -> np.ndarray:
    """It has the digits of float16, and the range of float32."""
    fractions, exponents = np.frexp(values)
    return np.asarray(np.ldexp(rounded(fractions, "float16"), exponents))


@functools.cache
def _pool(dtype: str) -> np.ndarray:
    """Drawing afresh for each call would take longer than the kernels do."""
    generator = np.random.default_rng(0)
    if dtype in FORMATS:
        return rounded(generator.standard_normal(_POOL_SIZE), dtype)
    most = np.iinfo(dtype).max // 64
    return generator.integers(-most, most, _POOL_SIZE).astype(dtype)


def drawing(seed: Sequence[int], dtype: str) -> Draw:
    """Normal values that `dtype` holds, or integers that fill all of its bits but a sum's."""
    chance, pool = random.Random(str(seed)), _pool(dtype)

    def draw(*shape: int, scale: float = 1.0) -> np.ndarray:
        start, count = chance.randrange(len(pool)), math.prod(shape)
        if start + count <= len(pool):
            values = pool[start : start + count].copy().reshape(shape)
        else:
            values = np.resize(np.roll(pool, -start), shape)
        return values if scale == 1 else rounded(values * scale, dtype)

    return draw


def to_array(x: Tensor) -> np.ndarray:
    return exact(x.detach().numpy())


def as_tuple(outputs: Any) -> tuple[Any, ...]:
    return tuple(outputs) if isinstance(outputs, tuple | list) else (outputs,)
