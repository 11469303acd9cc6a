"""What PaddleFormers' model families leave unsaid about their splits, by `model_type`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class DecoderFamily:
    """A family that PaddleFormers builds from its own layers, without `paddlefleet`.

    Attributes:
        columns: The column-parallel layers of a decoder layer.
        rows: Its row-parallel layers.
        rotary: The name of the class that makes its rotary tables, beside its model.
        has_bias: Whether one of those layers has a bias, from the config and the layer's name.
        groups_by_head: Whether `qkv_proj` keeps each key-value head next to its queries.
        zeroes_padding: Whether its embedding gives zeros for `pad_token_id`.
        takes_loss_mask: Whether its loss heeds the input `loss_mask`.
    """

    columns: tuple[str, ...]
    rows: tuple[str, ...]
    rotary: str
    has_bias: Callable[[Any, str], bool]
    groups_by_head: bool = True
    zeroes_padding: bool = False
    takes_loss_mask: bool = False


def _biased_by(option: str) -> Callable[[Any, str], bool]:
    return lambda config, layer: config.get("mlp_bias" if "mlp." in layer else option, False)


_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_ROWS = ("self_attn.o_proj", "mlp.down_proj")

FAMILIES = {
    "ernie4_5": DecoderFamily(
        ("self_attn.qkv_proj", "mlp.up_gate_proj"),
        _ROWS,
        "ernie4_5.modeling.Ernie4_5RotaryEmbedding",
        _biased_by("use_bias"),
        takes_loss_mask=True,
    ),
    "gemma3_text": DecoderFamily(
        ("self_attn.qkv_proj", "mlp.up_gate_proj"),
        _ROWS,
        "gemma3_text.modeling.Gemma3RotaryEmbedding",
        _biased_by("attention_bias"),
        zeroes_padding=True,
    ),
    "gpt_oss": DecoderFamily(
        _QKV, _ROWS[:1], "gpt_oss.modeling.GptOssRotaryEmbedding", _biased_by("attention_bias")
    ),
    "llama": DecoderFamily(
        (*_QKV, "mlp.gate_proj", "mlp.up_proj"),
        _ROWS,
        "llama.modeling.LlamaRotaryEmbedding",
        _biased_by("attention_bias"),
        zeroes_padding=True,
    ),
    "phi3": DecoderFamily(
        ("self_attn.qkv_proj", "mlp.gate_up_proj"),
        _ROWS,
        "phi3.modeling.Phi3RotaryEmbedding",
        lambda config, layer: "mlp." in layer and config.get("mlp_bias", False),
        groups_by_head=False,
        takes_loss_mask=True,
    ),
}


def family_of(config: Any) -> DecoderFamily | None:
    return FAMILIES.get(getattr(config, "model_type", ""))


def fused_parts(config: Any, layer: str) -> tuple[int, ...]:
    """The proportions of a fused layer's parts, of which a rank holds a piece each. Else `()`."""
    family, leaf = family_of(config), layer.rpartition(".")[2]
    if family is None or leaf not in ("up_gate_proj", "gate_up_proj", "qkv_proj"):
        return ()
    if not layer.endswith(family.columns):  # GptOss's experts are whole
        return ()
    if leaf != "qkv_proj":
        return 1, 1
    if family.groups_by_head:
        return (1,)
    return config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads
