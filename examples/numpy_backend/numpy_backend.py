"""A whole backend. NumPy stands where a vendor's kernel library would."""

import paddle

from vendor_layers import Backend
from vendor_layers.backend import Refusal


class NumpyBackend(Backend):
    devices = ("cpu",)
    priority = 5  # below the built-in cpu backend; a real chip keeps the default of 100

    def matmul(self, a, b, transpose_a, transpose_b, bias, precision):
        if a.dtype != paddle.float32:
            return Refusal("the library takes only float32", "Use float32 parameters.")
        left, right = a.numpy(), b.numpy()
        out = (left.T if transpose_a else left) @ (right.T if transpose_b else right)
        return paddle.to_tensor(out if bias is None else out + bias.numpy())

    def matmul_all_reduce(self, x, weight, transpose_weight, comm):
        # Refuse before communicating, and only for reasons that every rank sees alike.
        if comm.size > 8:
            return Refusal("the fused kernel joins at most 8 ranks", "Use a lower degree.")
        partial = self.matmul(x, weight, False, transpose_weight, None, "float32")
        if isinstance(partial, Refusal):
            return partial
        return comm.all_reduce(partial, overwrite=True)

    def precision_refusal(self, precision):
        return Refusal("the library has no bfloat16 matmul", "Leave matmul_precision at float32.")

    def notes(self):
        return ["The numpy backend is an example. The cpu backend is faster."]
