"""`Backend`: every method that a vendor may override."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from vendor_layers.backend.recording import Recording
from vendor_layers.backend.refusal import Refusal

if TYPE_CHECKING:
    from paddle import Tensor

    from vendor_layers.backend.attention_options import AttentionOptions, AttentionResult
    from vendor_layers.backend.block import BlockOptions, BlockResult, BlockWeights
    from vendor_layers.backend.decoder import Decoder, DecoderWeights
    from vendor_layers.backend.token_rule import TokenRule
    from vendor_layers.comm import Communicator
    from vendor_layers.paddle_internals.groups import Group


FUSED_COLLECTIVES = ("all_gather_matmul", "matmul_reduce_scatter", "matmul_all_reduce")
"""The names of the products that are fused with a collective."""
ATTENTION_BLOCKS = ("attention_block", "attention_block_gradients")
OPERATIONS = [
    "matmul",
    *FUSED_COLLECTIVES,
    "fused_matmul_bias",
    "accumulate_weight_gradient",
    "parallel_matmul",
    "cross_entropy_terms",
    "parallel_cross_entropy",
    "matmul_operand",
    "embedding_gradient",
    "sum_of_squares",
    "adamw",
    *ATTENTION_BLOCKS,
    "transformer_block",
    "decoder",
    "choose_tokens",
]
"""The operations' names, to read only: the core's own, then each that `ops` has declared."""


@dataclass(frozen=True)
class Device:
    """Where Paddle puts new tensors: "cpu", "gpu", "rocm", "xpu" or a plug-in's type."""

    type: str
    index: int = 0


@dataclass(frozen=True)
class AdamWStep:
    """One update's settings. The powers are the betas' at this step, for the bias corrections.

    Attributes:
        scale: What the gradient is first multiplied by, in place: its unscaling and clipping.
        decay: The parameter is first multiplied by `1 - rate * decay`.
    """

    scale: float
    rate: float
    decay: float
    beta1: float
    beta2: float
    beta1_power: float
    beta2_power: float
    epsilon: float


class Backend:
    """A device's fast paths. Register a subclass in the entry-point group `vendor_layers.backends`.

    An operation returns its result or a `Refusal`. One that communicates must decide before it
    does, from what all ranks know alike: the core passes it equal shapes on every rank.
    Exceptions propagate; a failed call is never retried on another path.

    Attributes:
        name: The entry point's name, which the resolver fills in.
        devices: The device types on which this backend is chosen automatically. Empty means any.
        priority: The highest usable backend wins. The built-in ones are 10 or lower.
        regathers: Gather a sequence-parallel input again in backward instead of keeping it.
        accumulates_wider: Whether `accumulate_weight_gradient` adds a 16-bit product to a float32
            total at the speed of a 16-bit matmul. If not, the core has it do so only on request.
        accumulates_batches: Whether it takes operands of more than two axes too, as rows.
    """

    name: str = ""
    devices: ClassVar[tuple[str, ...]] = ()
    priority: ClassVar[int] = 100
    regathers: bool = False
    accumulates_wider: bool = True
    accumulates_batches: bool = False

    def probe(self, device: Device) -> Refusal | None:
        """Say why this backend cannot run on `device`, or return None and get ready to."""
        if self.devices and device.type not in self.devices:
            return Refusal(f"it serves {', '.join(self.devices)}, and the device is {device.type}")
        return None

    def implementation(self, operation: str) -> str | Refusal | None:
        """What runs `operation`, decided once after `probe`.

        Returns a short label if this backend does, None if the portable path does by design, and
        a `Refusal` if the portable path does because something is missing or broken.
        """
        overridden = getattr(type(self), operation, None) is not getattr(Backend, operation, None)
        return self.name if overridden else None

    def precision_refusal(self, precision: str) -> Refusal | None:
        """Why `matmul` will run in float32 although it is asked for `precision`, if it will."""
        return None

    def training_refusal(self) -> Refusal | None:
        """Why this device cannot run a backward pass, if it cannot. The core then refuses one."""
        return None

    def notes(self) -> list[str]:
        """Lines for `explain`, such as how to turn a fast path on."""
        return []

    def communicator(self, group: Group) -> Communicator:
        """The collectives for a group of two or more ranks. Every member calls this together."""
        from vendor_layers.comm import default_communicator  # here, since it imports Paddle

        return default_communicator(group)

    def layer(self, name: str, portable: type) -> type | Refusal:
        """The class to hand out for a public layer name, given our portable one."""
        return portable

    def recording(self, lasting: Sequence[Tensor]) -> Recording | Refusal | None:
        """A way to record one call of a `Replay`, or None if this backend has none.

        `lasting` are the weights that the call may read: their values change, but not their place.
        They are alive at every replay, so the recording need not keep them.
        """
        return None

    def weight_memory(self, like: Sequence[Tensor]) -> Sequence[Tensor | None]:
        """Where `from_pretrained` should load each of these parameters, which have no values yet.

        Give an empty tensor of its shape and dtype, or None to let Paddle allocate it.
        """
        return [None] * len(like)

    def release_memory(self) -> None:
        """Give back what the backend keeps for reuse."""

    # Matmuls take 2-D tensors, possibly strided, and need no gradient.

    def matmul(
        self,
        a: Tensor,
        b: Tensor,
        transpose_a: bool,
        transpose_b: bool,
        bias: Tensor | None,
        precision: str,
    ) -> Tensor | Refusal:
        """`a @ b + bias`. With `precision` "bfloat16", float32 operands may be rounded to it."""
        raise NotImplementedError

    def matmul_operand(self, x: Tensor, precision: str) -> Tensor | Refusal:
        """A float32 matrix, rounded as `matmul` would round it. Only for reduced precisions.

        A layer asks once for each operand of its forward and backward, and passes the results to
        `matmul` and `accumulate_weight_gradient`, whose own results stay float32.
        """
        raise NotImplementedError

    def all_gather_matmul(
        self, x: Tensor, weight: Tensor, transpose_weight: bool, comm: Communicator
    ) -> tuple[Tensor, Tensor] | Refusal:
        """Gather the ranks' rows of `x`; return `(gathered @ weight, gathered)`."""
        raise NotImplementedError

    def matmul_reduce_scatter(
        self, x: Tensor, weight: Tensor, transpose_weight: bool, comm: Communicator
    ) -> Tensor | Refusal:
        """Sum `x @ weight` over the ranks; return this rank's equal share of the rows."""
        raise NotImplementedError

    def matmul_all_reduce(
        self, x: Tensor, weight: Tensor, transpose_weight: bool, comm: Communicator
    ) -> Tensor | Refusal:
        """Sum `x @ weight` over the ranks."""
        raise NotImplementedError

    def fused_matmul_bias(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor | Refusal:
        """`x @ weight + bias` in one kernel, for layers built with `fuse_matmul_bias=True`."""
        raise NotImplementedError

    def accumulate_weight_gradient(
        self, x: Tensor, grad: Tensor, total: Tensor
    ) -> Tensor | Refusal:
        """Add `x.T @ grad` to `total` in place, with `auto_cast` off.

        `total` is contiguous, and in float32 or in the dtype of the other two.
        """
        raise NotImplementedError

    # These three take non-empty float32 tensors, and need no gradient.

    def embedding_gradient(self, ids: Tensor, grad: Tensor, rows: int) -> Tensor | Refusal:
        """`[rows, width]`, in which row `ids[t]` is the sum of the rows `t` of `grad`."""
        raise NotImplementedError

    def sum_of_squares(self, x: Tensor) -> Tensor | Refusal:
        """Of shape `[1]`, for the norm of a gradient."""
        raise NotImplementedError

    def adamw(
        self, parameter: Tensor, grad: Tensor, moment1: Tensor, moment2: Tensor, step: AdamWStep
    ) -> Tensor | Refusal:
        """Update all four in place, as Paddle's AdamW does, and return `parameter`."""
        raise NotImplementedError

    def transformer_block(
        self, x: Tensor, cos: Tensor, sin: Tensor, weights: BlockWeights, options: BlockOptions
    ) -> BlockResult | Refusal:
        """A block of the Llama kind, for `vendor_layers.models`. It records no gradient itself.

        With `h = x + rotary_attention(rms_norm(x) @ qkv) @ output`, the result is
        `h + swiglu(rms_norm(h) @ gate_up) @ down`. `x` is `[batch * sequence, hidden]`, with at
        least 32 rows, and the tables are those of `ops.rotary_attention`. All are contiguous
        float32. After a refusal, the core calls the block's layers, which is no fallback.
        """
        raise NotImplementedError

    # These two serve ring attention, `dropout` and `return_lse`. They take non-empty tensors,
    # possibly strided, and need no gradient.

    def attention_block(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> AttentionResult | Refusal:
        """Attention to a block of the keys, with the statistics that let the core join blocks.

        A causal block has as many queries as keys. A query that sees none has an `out` of zeros,
        a `peak` of -inf and a `total` of 0. Refuse any option that the kernel lacks: the core
        cuts documents and windows into plain blocks, and asks again.
        """
        raise NotImplementedError

    def attention_block_gradients(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        options: AttentionOptions,
        whole: AttentionResult,
        grad: Tensor,
    ) -> Sequence[Tensor] | Refusal:
        """This block's part of the gradients of the query, the key and the value.

        `whole` is the result over all the blocks, and `grad` is the gradient of its `out`. A
        weight is `exp(score - whole.peak) / whole.total`; `peak` is never -inf, nor `total` 0.
        If `attention_block` has taken a call with dropout, this must take it too, and drop the
        same weights.
        """
        raise NotImplementedError

    # These two serve the `generate` of `vendor_layers.models`.

    def decoder(self, weights: DecoderWeights, comm: Communicator | None) -> Decoder | Refusal:
        """What runs this whole model, in place of its layers. `comm` is the tensor group's.

        The core asks once in each call of `generate`. Do not communicate yet: if any rank
        refuses, all of them call the layers.
        """
        raise NotImplementedError

    def choose_tokens(self, logits: Tensor, rules: Mapping[int, TokenRule]) -> list[int] | Refusal:
        """For each `row: rule` in order, `rule.choose(logits[row])`. It may change `logits`."""
        raise NotImplementedError

    # The operations below are differentiable: they record their own gradients.

    def parallel_matmul(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, transpose: bool, gather: bool
    ) -> Tensor | Refusal:
        """`mpu.parallel_matmul` on fleet's tensor group, for an evenly split weight."""
        raise NotImplementedError

    def cross_entropy_terms(self, logits: Tensor, target: Tensor) -> Tensor | Refusal:
        """`[rows, 4]`. Take each row's peak, its largest logit, out of it. Then give its
        log-sum-exp, its logit at `target` (0 for -1), its sum, and the peak.

        The peak is a constant in backward. A row may be all -inf, and then so are its log-sum-exp
        and peak. A row whose terms get a zero gradient gets zeros, even if it holds NaN.
        Backward may write the gradient over `logits` if `tensors.is_disposable(logits)`.
        """
        raise NotImplementedError

    def parallel_cross_entropy(
        self, logits: Tensor, target: Tensor, ignore_index: int, comm: Communicator
    ) -> Tensor | Refusal:
        """Each row's loss, from `[rows, this rank's equal share of the vocabulary]`.

        It is for a kernel that communicates by itself. `target` is `[rows]`, in the whole
        vocabulary. An ignored row has a loss and a gradient of 0, even if it holds NaN.
        """
        raise NotImplementedError

    # A method with the name of any operation in `ops.declarations()` takes it over, with the
    # arguments of its `portable` form: checked, non-empty, local tensors. These are some of them.

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor | Refusal:
        """Normalise the last axis. `weight` is 1-D; the result has the dtype of `x`."""
        raise NotImplementedError

    def add_rms_norm(
        self, x1: Tensor, x2: Tensor, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor, Tensor] | Refusal:
        """`(y, rstd, x1 + x2)`. Without it, the core adds and then calls `rms_norm`."""
        raise NotImplementedError

    def rotary_mul(self, x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor | Refusal:
        """The tables have as many axes as `x`, each of its size or of size 1."""
        raise NotImplementedError

    def swiglu(self, x: Tensor, y: Tensor | None) -> Tensor | Refusal:
        """`silu(x) * y`. If `y` is None, the two are the halves of the last axis of `x`."""
        raise NotImplementedError

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        causal: bool,
        mask: Tensor | None,
        scale: float,
    ) -> Tensor | Refusal:
        """`mask` has four axes. `causal` aligns the last query with the last key."""
        raise NotImplementedError

    def packed_attention(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor | Refusal:
        """Attention with documents, a window or both. Refuse any option that the kernel lacks.

        A NaN in one document must not reach another. Without this method, the core calls
        `attention` for each document, or for each piece of a window.
        """
        raise NotImplementedError

    def moe_token_permute(self, tokens: Tensor, sources: Tensor) -> Tensor | Refusal:
        """The rows `sources` of `tokens`. The core has sorted the expert ids."""
        raise NotImplementedError

    def moe_token_unpermute(
        self, permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None
    ) -> Tensor | Refusal:
        """`sorted_indices` is `[T, K]`, like `probs`. A row past the end counts as zeros."""
        raise NotImplementedError
