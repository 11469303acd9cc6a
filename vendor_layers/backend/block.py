"""What `Backend.transformer_block` is given, and what it gives. No Paddle."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from vendor_layers.backend.attention_options import AttentionOptions

if TYPE_CHECKING:
    from paddle import Tensor

InPlace = Callable[["Tensor", "Tensor"], bool]


class BlockWeights(NamedTuple):
    """Contiguous float32 tensors whose shapes fit together. The matrices are `[inputs, outputs]`.

    Attributes:
        qkv: Gives the query heads, then the key heads, then the value heads.
        gate_up: Gives the gate, and then what that multiplies.
    """

    attention_norm: Tensor
    qkv: Tensor
    output: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor


class BlockOptions(NamedTuple):
    """Those of its two norms, of `ops.rotary_attention` and of `Backend.matmul`.

    Attributes:
        attention: It is causal, and has no mask and no dropout.
    """

    epsilons: tuple[float, float]
    key_heads: int
    rotary_mode: str
    attention: AttentionOptions
    precision: str


class BlockResult(NamedTuple):
    """A block's output, and the way to its gradients.

    Attributes:
        kept: The tensors that backward needs besides the weights. The core keeps them for it.
        gradients: `gradients(kept, weights, grad, wanted)` is called at most once, and may
            overwrite those of `kept` that the block has made. It returns the gradient of `x`, and
            then those of the weights. It must hold no tensor itself. For each weight, `wanted` has
            False if that is frozen, or True, or for a matrix a function `add(inputs, grads)` to try
            first. If that returns True, it has added `inputs.T @ grads` to the weight's gradient
            in place. Give None for such a weight, and for a frozen one.
    """

    out: Tensor
    kept: Sequence[Tensor]
    gradients: Callable[
        [Sequence[Tensor], BlockWeights, Tensor, Sequence[bool | InPlace]], Sequence[Tensor | None]
    ]
