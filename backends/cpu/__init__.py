"""The tuned CPU path: oneDNN matmuls, C kernels, and collectives through shared memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers import ops
from vendor_layers.backend import (
    AdamWStep,
    AttentionOptions,
    AttentionResult,
    BlockOptions,
    BlockResult,
    BlockWeights,
    Decoder,
    DecoderWeights,
    Device,
    Recording,
    Refusal,
    TokenRule,
)
from vendor_layers.backends.cpu import functions, libraries, memory, quantized, update
from vendor_layers.backends.cpu.attention import Attention, RotaryAttention, stay_tame
from vendor_layers.backends.cpu.block import Block
from vendor_layers.backends.cpu.decoder import KernelDecoder, choose_token
from vendor_layers.backends.cpu.decoder_structs import DecoderStructs
from vendor_layers.backends.cpu.grouped import GroupedMatmul
from vendor_layers.backends.cpu.matmul import NO_BFLOAT16, MatmulBackend
from vendor_layers.backends.cpu.memory import refuse_unless_float32
from vendor_layers.backends.cpu.pool import Pool
from vendor_layers.backends.cpu.recording import KernelRecording
from vendor_layers.backends.cpu.shared_memory import SharedMemoryCommunicator
from vendor_layers.comm import Communicator, NotOneHost, default_communicator
from vendor_layers.paddle_internals.groups import Group
from vendor_layers.tensors import cast, widened
from vendor_layers.toolkit import current_precision, flag

__all__ = ["CpuBackend"]

_TRAINED_MASK = Refusal("the CPU kernel has no gradient for the mask", "Detach the mask.")
# A subclass that has its own kernel for a part does not inherit the whole, which would skip that.
_PARTS: dict[str, tuple[str, ...]] = {
    "rotary_attention": ("rotary_mul", "attention", "packed_attention")
}
_PARTS["transformer_block"] = (
    *(*_PARTS["rotary_attention"], "rotary_attention"),
    *("matmul", "rms_norm", "add_rms_norm", "swiglu"),
)
_SLOW_PAIRS = (
    'matmul_precision("bfloat16"): these C kernels cannot use the bfloat16 instructions, so '
    "attention is slower than in float32. They need AVX-512, and GCC 10 or later."
)


class CpuBackend(MatmulBackend):
    """The backend `cpu`. It leaves to Paddle whatever this processor or build lacks."""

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
            memory.pool = None if flag("VENDOR_LAYERS_NO_POOL") else Pool(kernels.library)
        if isinstance(onednn, Refusal):
            self._missing["matmul"] = onednn
        else:
            self.use(onednn, None if isinstance(kernels, Refusal) else kernels)
        return None

    def implementation(self, operation: str) -> str | Refusal | None:
        if super().implementation(operation) is None:
            return None
        if any(self._has_own(part) for part in _PARTS.get(operation, ())):
            return None
        if operation == "transformer_block":  # what is missing shows in its parts
            return (
                None if self._missing else f"oneDNN and C kernels ({self._kernels.instruction_set})"
            )
        if operation == "matmul_operand" and self.precision_refusal("bfloat16"):
            return None
        if operation in ("matmul", "matmul_operand", "accumulate_weight_gradient"):
            return self._missing.get("matmul", "oneDNN")
        if operation == "quantized_matmul" and "matmul" in self._missing:
            return self._missing["matmul"]
        if operation == "grouped_matmul":
            return self._missing.get("matmul") or self._missing.get("kernels", "oneDNN")
        return self._missing.get("kernels") or f"C kernel ({self._kernels.instruction_set})"

    def _has_own(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(CpuBackend, method)

    def precision_refusal(self, precision: str) -> Refusal | None:
        if "matmul" in self._missing or precision == "float32":
            return None
        return NO_BFLOAT16 if self._onednn.gemm_bfloat16 is None else None

    def notes(self) -> list[str]:
        refusal = self.precision_refusal("bfloat16")
        if refusal:
            return [f'matmul_precision("bfloat16"): {refusal.reason}.']
        return [] if self._missing or self._kernels.has_pair_instruction else [_SLOW_PAIRS]

    def communicator(self, group: Group) -> Communicator:
        try:
            return SharedMemoryCommunicator(group)
        except NotOneHost as error:
            comm = default_communicator(group)
            if not error.spans_hosts:
                remedy = "Run the ranks of a host as one user on Linux, with memory to spare."
                comm.fallback = Refusal(f"there is no shared memory ({error})", remedy)
            return comm

    def embedding_gradient(self, ids: Tensor, grad: Tensor, rows: int) -> Tensor | Refusal:
        refusal = refuse_unless_float32(grad)
        return refusal or update.embedding_gradient(self._kernels, ids, grad, rows)

    def sum_of_squares(self, x: Tensor) -> Tensor | Refusal:
        return refuse_unless_float32(x) or update.sum_of_squares(self._kernels, x)

    def adamw(
        self, parameter: Tensor, grad: Tensor, moment1: Tensor, moment2: Tensor, step: AdamWStep
    ) -> Tensor | Refusal:
        return update.adamw(self._kernels, (parameter, grad, moment1, moment2), step)

    def recording(self, lasting: Sequence[Tensor]) -> Recording | Refusal:
        if refusal := next(iter(self._missing.values()), None):
            return refusal
        return KernelRecording(self._kernels, lasting)

    def decoder(self, weights: DecoderWeights, comm: Communicator | None) -> Decoder | Refusal:
        structs = DecoderStructs(weights)
        gemm = 0 if "matmul" in self._missing else self._onednn.gemm_address
        return structs.refusal or KernelDecoder(self._kernels, gemm, weights, structs, comm)

    def choose_tokens(self, logits: Tensor, rules: Mapping[int, TokenRule]) -> list[int] | Refusal:
        if refusal := refuse_unless_float32(logits):
            return refusal
        logits = functions.dense(logits)
        return [choose_token(self._kernels, logits, *pair) for pair in rules.items()]

    def weight_memory(self, like: Sequence[Tensor]) -> Sequence[Tensor | None]:
        pool = memory.pool
        return super().weight_memory(like) if pool is None else pool.take_weights(like)

    def release_memory(self) -> None:
        if memory.pool is not None:
            memory.pool.release()

    def grouped_matmul(
        self, x: Tensor, weight: Tensor, group_sizes: Sequence[int], precision: str
    ) -> Tensor | Refusal:
        kernel = GroupedMatmul(self._onednn, self._kernels, group_sizes, precision)
        return _in_float32(kernel, x, weight)

    def dequantize(
        self, codes: Tensor, scales: Tensor, width: int, starts: Tensor | None
    ) -> Tensor | Refusal:
        refusal = quantized.refuse_weight(codes, scales, starts)
        return (
            refusal
            or quantized.QuantizedOperand(self._kernels, codes, scales, width, starts).decoded()
        )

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
        weight = quantized.QuantizedOperand(self._kernels, codes, scales, width, starts)
        return _in_float32(functools.partial(weight.times, self._onednn, transpose), x)

    def cross_entropy_terms(self, logits: Tensor, target: Tensor) -> Tensor | Refusal:
        return refuse_unless_float32(logits) or functions.LossTerms(self._kernels)(logits, target)

    def _rounds(self) -> bool:
        """Whether `matmul_precision("bfloat16")` is on, and the matmuls heed it."""
        if current_precision() == "float32" or "matmul" in self._missing:
            return False
        return self._onednn.gemm_bfloat16 is not None

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor | Refusal:
        norm = functions.RmsNorm(self._kernels, epsilon, self._rounds())
        if not isinstance(out := _in_float32(norm, x, None, weight), Refusal):
            norm.offer(out, functools.partial(self.rms_norm, epsilon=epsilon), x, weight)
        return out

    def add_rms_norm(
        self, x1: Tensor, x2: Tensor, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor, Tensor] | Refusal:
        norm = functions.RmsNorm(self._kernels, epsilon, self._rounds())
        if isinstance(out := _in_float32(norm, x1, x2, weight), Refusal):
            return out
        norm.offer(out[0], functools.partial(self.rms_norm, epsilon=epsilon), out[1], weight)
        return out[0], norm.rstd, out[1]

    def layer_norm(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float
    ) -> Tensor | Refusal:
        return _in_float32(functions.LayerNormKernel(self._kernels, epsilon), x, weight, bias)

    def gelu(self, x: Tensor, approximate: bool) -> Tensor | Refusal:
        return _in_float32(functions.Gelu(self._kernels, approximate), x)

    def rotary_mul(self, x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor | Refusal:
        return _in_float32(functions.Rotary(self._kernels, mode), x, cos, sin)

    def swiglu(self, x: Tensor, y: Tensor | None) -> Tensor | Refusal:
        kernel = functions.Swiglu(self._kernels, self._rounds())
        if not isinstance(out := _in_float32(kernel, x, y), Refusal):
            kernel.offer(out, self.swiglu, x, y)
        return out

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        causal: bool,
        mask: Tensor | None,
        scale: float,
    ) -> Tensor | Refusal:
        return self._attend(query, key, value, AttentionOptions(causal, mask, scale))

    def packed_attention(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor | Refusal:
        return self._attend(query, key, value, options)

    def rotary_attention(
        self,
        qkv: Tensor,
        cos: Tensor,
        sin: Tensor,
        key_heads: int,
        mode: str,
        options: AttentionOptions,
    ) -> Tensor | Refusal:
        is_usual = cos.stop_gradient and sin.stop_gradient and libraries.listener.get() is None
        if is_usual := is_usual and not refuse_unless_float32(qkv, cos, sin):
            heads, *tables = map(functions.dense, (qkv, cos, sin))
            is_usual = stay_tame(self._kernels, heads.data_ptr(), math.prod(qkv.shape), *tables)
        if not is_usual:  # the separate kernels take it, and the core hides any junk from those
            in_steps = ops.declarations()["rotary_attention"].portable
            return in_steps(qkv, cos, sin, key_heads, mode, options)
        kernel = RotaryAttention(self._kernels, options, self._rounds(), key_heads, mode)
        return kernel(qkv, cos, sin)

    def transformer_block(
        self, x: Tensor, cos: Tensor, sin: Tensor, weights: BlockWeights, options: BlockOptions
    ) -> BlockResult | Refusal:
        # The core has checked all but where they are.
        if not memory.NO_OTHER_DEVICE and (refusal := refuse_unless_float32(x, cos, sin, *weights)):
            return refusal
        block = Block(self._onednn, self._kernels, x, cos, weights, options)
        return block.forward(x, cos, sin, weights)

    def attention_block(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> AttentionResult | Refusal:
        inputs = [widened(x) for x in (query, key, value)]
        if refusal := refuse_unless_float32(*inputs):
            return refusal
        found = Attention(self._kernels, options).block(*inputs, options.mask)
        return found._replace(out=cast(found.out, query.dtype))

    def attention_block_gradients(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        options: AttentionOptions,
        whole: AttentionResult,
        grad: Tensor,
    ) -> Sequence[Tensor] | Refusal:
        inputs = [widened(x) for x in (query, key, value)]
        if refusal := refuse_unless_float32(*inputs):
            return refusal
        kernel = Attention(self._kernels, options)
        found = kernel.block_gradients([*inputs, options.mask], whole, grad)
        return [cast(x, query.dtype) for x in found]

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor | Refusal:
        mask = options.mask
        if mask is not None and not mask.stop_gradient and paddle.is_grad_enabled():
            return _TRAINED_MASK
        is_recorded = libraries.listener.get() is not None  # a replay reads caches in place
        kernel = Attention(self._kernels, options, self._rounds() and not is_recorded)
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
