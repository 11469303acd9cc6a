"""Backends for runs of the real command."""

import ctypes
import time
from typing import ClassVar

import paddle
from planted import FAULTS

from vendor_layers.backend import Refusal, Unsupported
from vendor_layers.backends.table import Operator, TableBackend

WrongBeyond1024 = FAULTS["matmul_is_wrong_beyond_1024"].backend


class Unsound(WrongBeyond1024):
    def matmul_all_reduce(self, x, weight, transpose_weight, comm):
        time.sleep(600 * comm.rank)
        return comm.all_reduce(paddle.matmul(x, weight, transpose_y=transpose_weight))

    def gelu(self, x, approximate):
        return Refusal("the kernel is not written yet")

    def swiglu(self, x, y):
        raise NotImplementedError

    layer_norm = swiglu

    def implementation(self, operation):
        if operation == "swiglu":
            return Refusal("the library is too old", "Upgrade it.")
        if operation == "layer_norm":
            return Unsupported("this chip has no such kernel")
        return super().implementation(operation)

    def notes(self):
        return ["It is unsound."]


class WithoutLibrary(TableBackend):
    priority = 100
    package = "chip_kernels"
    operators: ClassVar = {
        "gelu": Operator("gelu", lambda gelu, *rest: gelu(*rest), ["float32"], 1)
    }

    def load(self):
        return ctypes.CDLL("libchip.so")
