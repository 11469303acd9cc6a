"""What the one decoder can be, in terms that no family owns."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass, field
from typing import Any

from vendor_layers.core.layout import whole_number
from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.models.rope import Rope

# For each of transformers' names: None for SiLU, or whether GELU takes its tanh form.
ACTIVATIONS = {
    "silu": None,
    "swish": None,
    "gelu": False,
    "gelu_new": True,
    "gelu_pytorch_tanh": True,
}
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
_SIZES_OR_ZERO = ("num_experts", "moe_intermediate_size", "shared_expert_intermediate_size")
_AMOUNTS = ("rms_norm_eps", "initializer_range", "router_aux_loss_coef", "embedding_scale")


@dataclass(frozen=True)
class Config:
    """A decoder's architecture. Where transformers has a name for a setting, this has the same.

    Attributes:
        num_key_value_heads: By default, as many as there are query heads.
        head_dim: By default, `hidden_size` over the query heads.
        pad_token_id: Looking this token up gives its embedding no gradient.
        qkv_bias, o_bias, mlp_bias: Which linear layers have a bias.
        qk_norm: Normalise each head's queries and keys before they are rotated.
        attention_scale: Of the scores; by default `head_dim ** -0.5`.
        windows: For each layer, how many keys a query sees, or None for all. Empty for no windows.
        window_rope: The rotary embedding of the layers with a window, if it is not `rope`.
        norm_offset: Norms multiply by `1 + weight`.
        post_norms: Attention's and the MLP's outputs are normalised too, as in Gemma.
        embedding_scale: A factor on the embedding's output.
        final_logit_softcapping: Logits become `cap * tanh(logits / cap)`.
        residual_dropout: On attention's and the MLP's outputs.
        num_experts: In each layer but `dense_layers`. With 0, every layer has a plain MLP.
        moe_intermediate_size: An expert's width; by default `intermediate_size`.
        shared_expert_intermediate_size: The width of a gated expert that every token goes through.
        router_aux_loss_coef: The weight of the experts' balancing loss in the model's loss.
        model_type: The family that it was read for.
    """

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    initializer_range: float = 0.02
    max_position_embeddings: int | None = None
    pad_token_id: int | None = None
    qkv_bias: bool = False
    o_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    attention_scale: float | None = None
    windows: tuple[int | None, ...] = ()
    rope: Rope = field(default_factory=Rope)
    window_rope: Rope | None = None
    norm_offset: bool = False
    post_norms: bool = False
    embedding_scale: float = 1.0
    final_logit_softcapping: float | None = None
    attention_dropout: float = 0.0
    residual_dropout: float = 0.0
    num_experts: int = 0
    num_experts_per_tok: int = 2
    moe_intermediate_size: int = 0
    shared_expert_intermediate_size: int = 0
    norm_topk_prob: bool = True
    dense_layers: tuple[int, ...] = ()
    router_aux_loss_coef: float = 0.0
    model_type: str = ""

    def __post_init__(self) -> None:
        for name in (*_SIZES, "num_attention_heads", *_SIZES_OR_ZERO):
            whole_number(name, getattr(self, name), int(name not in _SIZES_OR_ZERO))
        for name in ("num_key_value_heads", "head_dim", "max_position_embeddings"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name))
        for name in _AMOUNTS:
            _require_number(name, getattr(self, name), math.inf)
        for name in ("attention_scale", "final_logit_softcapping"):
            _require_number(name, getattr(self, name) or 0, math.inf)
        if (pad := self.pad_token_id) is not None and not (
            isinstance(pad, numbers.Integral) and -self.vocab_size <= pad < self.vocab_size
        ):
            raise UsageError(f"pad_token_id must be one of {self.vocab_size} ids, not {pad!r}.")
        for name in ("attention_dropout", "residual_dropout"):
            _require_number(name, getattr(self, name), 1)
        for name, kind in self.__annotations__.items():
            if kind == "bool" and getattr(self, name) not in (True, False, None):
                raise UsageError(f"{name} must be true or false, not {getattr(self, name)!r}.")
        if self.num_attention_heads % self.kv_heads:
            raise UsageError(
                f"num_key_value_heads, {self.kv_heads}, must divide num_attention_heads, "
                f"{self.num_attention_heads}."
            )
        if self.windows and len(self.windows) != self.num_hidden_layers:
            raise UsageError(
                f"There are {self.num_hidden_layers} layers, but a type or window for "
                f"{len(self.windows)}."
            )
        for window in filter(lambda window: window is not None, self.windows):
            whole_number("sliding_window", window)
        known = [name for name, form in ACTIVATIONS.items() if form is None or not self.num_experts]
        if self.hidden_act not in known:
            raise UnsupportedError(
                f"The activation {self.hidden_act!r} is not implemented"
                f"{' for experts' * bool(self.num_experts)}. We have {', '.join(known)}."
            )
        for rope in self.ropes:
            rope.frequencies(self.head_width)

    @property
    def kv_heads(self) -> int:
        """`num_key_value_heads`, or its default."""
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_width(self) -> int:
        """`head_dim`, or its default."""
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def ropes(self) -> tuple[Rope, ...]:
        """That of the layers without a window first, and that of those with one last."""
        return (self.rope,) if self.window_rope is None else (self.rope, self.window_rope)


def _require_number(name: str, value: Any, limit: float) -> None:
    if not (isinstance(value, numbers.Real) and 0 <= float(value) < limit):
        below = f" and less than {limit}" * math.isfinite(limit)
        raise UsageError(f"{name} must be a number of at least 0{below}, not {value!r}.")
