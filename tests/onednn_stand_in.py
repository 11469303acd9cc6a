"""Few processors can run oneDNN's bfloat16 matmul, so NumPy reads the same raw arguments."""

import ctypes

import numpy as np


def matrix_at(address, kind, rows, columns, stride):
    assert stride >= columns
    flat = np.ctypeslib.as_array((kind * ((rows - 1) * stride + columns)).from_address(address))
    strides = stride * flat.itemsize, flat.itemsize
    return np.lib.stride_tricks.as_strided(flat, (rows, columns), strides)


class StandInOneDnn:
    gemm = None  # so that a float32 product fails

    def __init__(self):
        self.calls = 0

    def gemm_bfloat16(self, letter_a, letter_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc):
        def read(address, letter, shape, stride):
            stored = shape[::-1] if letter == b"T" else shape
            bits = matrix_at(address, ctypes.c_uint16, *stored, stride)
            values = (bits.astype("uint32") << 16).view("float32").astype("float64")
            return values.T if letter == b"T" else values

        self.calls += 1
        out = matrix_at(c, ctypes.c_float, m, n, ldc)
        product = alpha * read(a, letter_a, (m, k), lda) @ read(b, letter_b, (k, n), ldb)
        out[:] = product + beta * out if beta else product
        return 0
