"""Element types, by Paddle's names. NumPy holds those that it lacks as their raw bits."""

from __future__ import annotations

import numpy as np

from vendor_layers.errors import CheckpointError

# Paddle's name: (the safetensors name, the NumPy type that holds it)
_TYPES = {
    "bool": ("BOOL", "?"),
    "uint8": ("U8", "u1"),
    "int8": ("I8", "i1"),
    "int16": ("I16", "<i2"),
    "int32": ("I32", "<i4"),
    "int64": ("I64", "<i8"),
    "float8_e4m3fn": ("F8_E4M3", "i1"),
    "float8_e5m2": ("F8_E5M2", "i1"),
    "float16": ("F16", "<f2"),
    "bfloat16": ("BF16", "<u2"),
    "float32": ("F32", "<f4"),
    "float64": ("F64", "<f8"),
    "complex64": ("C64", "<c8"),
}
CODES = {name: code for name, (code, _) in _TYPES.items()}
STORAGE = {name: np.dtype(storage) for name, (_, storage) in _TYPES.items()}
FLOATS = ("float16", "bfloat16", "float32", "float64")


def of_paddle_array(array: np.ndarray) -> str:
    """Paddle hands bfloat16 to NumPy as uint16, and has no uint16 of its own."""
    return "bfloat16" if array.dtype == np.uint16 else array.dtype.name


def convert(array: np.ndarray, source: str, target: str) -> np.ndarray:
    """The same numbers in another of `FLOATS`, rounded to nearest even."""
    if source == target:
        return array
    shape = array.shape
    values: np.ndarray = array.reshape(-1)
    if source == "bfloat16":
        values = (values.astype(np.uint32) << 16).view(np.float32)
    if target != "bfloat16":
        return values.astype(STORAGE[target], copy=False).reshape(shape)
    values = values.astype(np.float32, copy=False)
    bits = values.view(np.uint32)
    rounded = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    rounded[np.isnan(values)] = 0x7FC0
    return rounded.reshape(shape)


def convert_in_range(what: str, array: np.ndarray, source: str, target: str) -> np.ndarray:
    """As `convert`, but it refuses to make a finite number infinite."""
    with np.errstate(over="ignore"):
        result = convert(array, source, target)
    if source != target and (lost := _is_infinite(result, target)).any():
        values = convert(array[lost], source, "float64")
        if finite := np.abs(values[np.isfinite(values)]).max(initial=0):
            raise CheckpointError(
                f"{what} holds {finite:g}, which overflows {target}. Choose a wider dtype."
            )
    return result


def _is_infinite(array: np.ndarray, dtype: str) -> np.ndarray:
    if dtype in ("bfloat16", "float16"):  # NumPy is slow at float16
        return array.view(np.uint16) & 0x7FFF == (0x7F80 if dtype == "bfloat16" else 0x7C00)
    return np.isinf(array)


def are_replicas(first: np.ndarray, second: np.ndarray, dtype: str) -> bool:
    """Whether two arrays are equal, but for the rounding of a device that is not deterministic.

    Tensors that are really different differ by about their own size.
    """
    if dtype not in FLOATS:
        return np.array_equal(first, second)
    a, b = (convert(array, dtype, "float64") for array in (first, second))
    scale = np.abs(a[np.isfinite(a)]).max(initial=0)
    return np.allclose(a, b, rtol=0, atol=0.02 * scale, equal_nan=True)


def raw(array: np.ndarray) -> memoryview:
    """The bytes of an array in C order: a view of it, if it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
