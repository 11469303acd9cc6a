"""The tuned CPU path: oneDNN matmuls, C kernels, and collectives through shared memory."""

from __future__ import annotations

from typing import TYPE_CHECKING

from paddle import Tensor

from vendor_layers.backend import Backend, Device, Refusal
from vendor_layers.backends.cpu import _functions, _libraries
from vendor_layers.backends.cpu._attention import Attention
from vendor_layers.backends.cpu._matmul import Matmul
from vendor_layers.backends.cpu._memory import refuse_unless_float32
from vendor_layers.backends.cpu._mesh import NoSharedMemory
from vendor_layers.backends.cpu._shared_memory import SharedMemoryCommunicator
from vendor_layers.comm import Communicator, default_communicator

if TYPE_CHECKING:
    from paddle.distributed.communication.group import Group

__all__ = ["CpuBackend"]

_TRAINED_MASK = Refusal("the CPU kernel has no gradient for the mask", "Detach the mask.")


class CpuBackend(Backend):
    devices = ("cpu",)
    priority = 10

    def probe(self, device: Device) -> Refusal | None:
        if refusal := super().probe(device):
            return refusal
        self._missing: dict[str, Refusal] = {}
        kernels, onednn = _libraries.load_kernels(), _libraries.load_onednn()
        if isinstance(kernels, Refusal):
            self._missing["kernels"] = kernels
        else:
            self._kernels = kernels
        if isinstance(onednn, Refusal):
            self._missing["matmul"] = onednn
        else:
            self._matmul = Matmul(onednn, None if isinstance(kernels, Refusal) else kernels)
        return None

    def implementation(self, operation: str) -> str | Refusal | None:
        if super().implementation(operation) is None:
            return None
        if operation == "matmul":
            return self._missing.get("matmul", "oneDNN")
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

    def cross_entropy_terms(self, logits: Tensor, target: Tensor) -> Tensor | Refusal:
        return refuse_unless_float32(logits) or _functions.LossTerms(self._kernels)(logits, target)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor | Refusal:
        refusal = refuse_unless_float32(x, weight)
        return refusal or _functions.RmsNorm(self._kernels, epsilon)(x, None, weight)

    def add_rms_norm(
        self, x1: Tensor, x2: Tensor, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor, Tensor] | Refusal:
        if refusal := refuse_unless_float32(x1, x2, weight):
            return refusal
        norm = _functions.RmsNorm(self._kernels, epsilon)
        y, total = norm(x1, x2, weight)
        return y, norm.rstd, total

    def rotary_mul(self, x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor | Refusal:
        refusal = refuse_unless_float32(x, cos, sin)
        return refusal or _functions.Rotary(self._kernels, mode)(x, cos, sin)

    def swiglu(self, x: Tensor, y: Tensor | None) -> Tensor | Refusal:
        return refuse_unless_float32(x, y) or _functions.Swiglu(self._kernels)(x, y)

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        causal: bool,
        mask: Tensor | None,
        scale: float,
    ) -> Tensor | Refusal:
        if mask is not None and not mask.stop_gradient:
            return _TRAINED_MASK
        refusal = refuse_unless_float32(query, key, value)
        return refusal or Attention(self._kernels, causal, scale)(query, key, value, mask)

    def moe_token_permute(self, tokens: Tensor, sources: Tensor) -> Tensor | Refusal:
        refusal = refuse_unless_float32(tokens)
        return refusal or _functions.CombineRows(self._kernels)(tokens, sources.unsqueeze(1), None)

    def moe_token_unpermute(
        self, permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None
    ) -> Tensor | Refusal:
        combine = _functions.CombineRows(self._kernels)
        refusal = refuse_unless_float32(permuted_tokens, probs)
        return refusal or combine(permuted_tokens, sorted_indices, probs)
