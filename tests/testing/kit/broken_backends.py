"""Backends for runs of the real command."""

import time

import paddle
from planted import FAULTS

from vendor_layers.backend import Refusal

WrongBeyond1024 = FAULTS["matmul_is_wrong_beyond_1024"].backend


class Unsound(WrongBeyond1024):
    def matmul_all_reduce(self, x, weight, transpose_weight, comm):
        time.sleep(600 * comm.rank)
        return comm.all_reduce(paddle.matmul(x, weight, transpose_y=transpose_weight))

    def gelu(self, x, approximate):
        return Refusal("the kernel is not written yet")

    def implementation(self, operation):
        if operation == "swiglu":
            return Refusal("the library is too old", "Upgrade it.")
        return super().implementation(operation)

    def notes(self):
        return ["It is unsound."]
