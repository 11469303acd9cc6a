"""The tuned CPU path: oneDNN matmuls, C kernels, and collectives through shared memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers.backend import Backend, Device, Refusal
from vendor_layers.backends.cpu import functions, libraries, quantized
from vendor_layers.backends.cpu.attention import Attention
from vendor_layers.backends.cpu.connections import NoSharedMemory
from vendor_layers.backends.cpu.grouped import GroupedMatmul
from vendor_layers.backends.cpu.matmul import Matmul
from vendor_layers.backends.cpu.memory import refuse_unless_float32
from vendor_layers.backends.cpu.shared_memory import SharedMemoryCommunicator
from vendor_layers.comm import Communicator, default_communicator
from vendor_layers.paddle_internals.groups import Group
from vendor_layers.tensors import cast, widened

__all__ = ["CpuBackend"]

_TRAINED_MASK = Refusal("the CPU kernel has no gradient for the mask", "Detach the mask.")


class CpuBackend(Backend):
    devices = ("cpu",)
    priority = 10

    def probe(self, device: Device) -> Refusal | None:
        if refusal := super().probe(device):
            return refusal
        self._missing: dict[str, Refusal] = {}
        kernels, onednn = libraries.load_kernels(), libraries.load_onednn()
        if isinstance(kernels, Refusal):
            self._missing["kernels"] = kernels
        else:
            self._kernels = kernels
        if isinstance(onednn, Refusal):
            self._missing["matmul"] = onednn
        else:
            self._onednn = onednn
            self._matmul = Matmul(onednn, None if isinstance(kernels, Refusal) else kernels)
        return None

    def implementation(self, operation: str) -> str | Refusal | None:
        if super().implementation(operation) is None:
            return None
        if operation == "matmul":
            return self._missing.get("matmul", "oneDNN")
        if operation == "quantized_matmul" and "matmul" in self._missing:
            return self._missing["matmul"]
        if operation == "grouped_matmul":
            return self._missing.get("matmul") or self._missing.get("kernels", "oneDNN")
        return self._missing.get("kernels") or f"C kernel ({self._kernels.instruction_set})"

    def precision_refusal(self, precision: str) -> Refusal | None:
        return None if "matmul" in self._missing else self._matmul.refusal(precision)

    def notes(self) -> list[str]:
        refusal = self.precision_refusal("bfloat16")
        return [f'matmul_precision("bfloat16"): {refusal.reason}.'] if refusal else []

    def communicator(self, group: Group) -> Communicator:
        try:
            return SharedMemoryCommunicator(group)
        except NoSharedMemory as error:
            comm = default_communicator(group)
            if not error.spans_hosts:
                remedy = "Run the ranks of a host as one user on Linux, with memory to spare."
                comm.fallback = Refusal(f"there is no shared memory ({error})", remedy)
            return comm

    def matmul(
        self,
        a: Tensor,
        b: Tensor,
        transpose_a: bool,
        transpose_b: bool,
        bias: Tensor | None,
        precision: str,
    ) -> Tensor | Refusal:
        return self._matmul(a, b, transpose_a, transpose_b, bias, precision)

    def grouped_matmul(
        self, x: Tensor, weight: Tensor, group_sizes: Sequence[int], precision: str
    ) -> Tensor | Refusal:
        kernel = GroupedMatmul(self._onednn, self._kernels, group_sizes, precision)
        return _in_float32(kernel, x, weight)

    def dequantize(
        self, codes: Tensor, scales: Tensor, width: int, starts: Tensor | None
    ) -> Tensor | Refusal:
        refusal = quantized.refuse_weight(codes, scales, starts)
        return refusal or quantized.Weight(self._kernels, codes, scales, width, starts).decoded()

    def quantized_matmul(
        self,
        x: Tensor,
        codes: Tensor,
        scales: Tensor | None,
        transpose: bool,
        width: int,
        starts: Tensor | None,
    ) -> Tensor | Refusal:
        if refusal := quantized.refuse_weight(codes, scales, starts):
            return refusal
        weight = quantized.Weight(self._kernels, codes, scales, width, starts)
        return _in_float32(functools.partial(weight.times, self._onednn, transpose), x)

    def cross_entropy_terms(
        self, logits: Tensor, target: Tensor, centred: bool = False
    ) -> Tensor | Refusal:
        kernel = functions.LossTerms(self._kernels, centred)
        return refuse_unless_float32(logits) or kernel(logits, target)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor | Refusal:
        return _in_float32(functions.RmsNorm(self._kernels, epsilon), x, None, weight)

    def add_rms_norm(
        self, x1: Tensor, x2: Tensor, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor, Tensor] | Refusal:
        norm = functions.RmsNorm(self._kernels, epsilon)
        out = _in_float32(norm, x1, x2, weight)
        return out if isinstance(out, Refusal) else (out[0], norm.rstd, out[1])

    def rotary_mul(self, x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor | Refusal:
        return _in_float32(functions.Rotary(self._kernels, mode), x, cos, sin)

    def swiglu(self, x: Tensor, y: Tensor | None) -> Tensor | Refusal:
        return _in_float32(functions.Swiglu(self._kernels), x, y)

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        causal: bool,
        mask: Tensor | None,
        scale: float,
    ) -> Tensor | Refusal:
        if mask is not None and not mask.stop_gradient and paddle.is_grad_enabled():
            return _TRAINED_MASK
        kernel = Attention(self._kernels, causal, scale)
        return _in_float32(lambda *heads: kernel(*heads, mask), query, key, value)

    def moe_token_permute(self, tokens: Tensor, sources: Tensor) -> Tensor | Refusal:
        return self.moe_token_unpermute(tokens, sources.unsqueeze(1), None)

    def moe_token_unpermute(
        self, permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None
    ) -> Tensor | Refusal:
        kernel = functions.CombineRows(self._kernels)
        return _in_float32(lambda x, p: kernel(x, sorted_indices.cpu(), p), permuted_tokens, probs)


def _in_float32(kernel: Callable[..., Any], first: Tensor, *others: Tensor | None) -> Any:
    """The kernel's result in the dtype of `first`. 16-bit tensors are widened for it."""
    if refuse_unless_float32(first, *others) is None:
        return kernel(first, *others)
    wide = [None if tensor is None else widened(tensor) for tensor in (first, *others)]
    if refusal := refuse_unless_float32(*wide):
        return refusal
    return paddle.utils.map_structure(lambda out: cast(out, first.dtype), kernel(*wide))
