"""What PaddleNLP's model families leave unsaid about their splits, by `model_type`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

Proportions = Callable[[Any], tuple[int, ...]]  # of a layer's fused parts, from the config
ANY_LENGTH, FIXED_LENGTH, IGNORED = "any length", "of seq_length", "ignored"


def _equal(count: int) -> Proportions:
    return lambda config: (1,) * count


def _queries_keys_values(config: Any) -> tuple[int, ...]:
    return config.num_attention_heads, config.multi_query_group_num, config.multi_query_group_num


_BLOCK, _HALVES, _THIRDS = _equal(1), _equal(2), _equal(3)  # grouped by head is one block


@dataclass(frozen=True)
class Flaw:
    """A config that PaddleNLP turns into another model when it splits it."""

    applies: Callable[[Any], bool]
    cause: str
    remedy: str


@dataclass(frozen=True)
class ModelFamily:
    """One family that PaddleNLP can split.

    Attributes:
        columns: By the end of a layer's name, the parts of its last axis. Each is split on its own.
        heads: The config's counts that the degree must divide.
        whole: The names of parameters that are marked as split, and are not.
        partial: Whole layers that, under sequence parallel, see only this rank's tokens.
        sequence: What sequences it takes under `sequence_parallel`, if it heeds that.
        reshards: Whether its attention sees the other ranks' tokens under `sep_parallel_degree`.
        has_ring: Likewise under `context_parallel_degree`.
        zeroes_padding: Whether its embedding gives zeros for `pad_token_id` when it is not split.
    """

    columns: Mapping[str, Proportions] = field(default_factory=dict)
    heads: tuple[str, ...] = ("num_attention_heads", "num_key_value_heads")
    whole: tuple[str, ...] = ()
    partial: tuple[str, ...] = ()
    sequence: str = FIXED_LENGTH
    reshards: bool = False
    has_ring: bool = False
    zeroes_padding: bool = False
    flaws: tuple[Flaw, ...] = ()


_QUERY_HEADS = ("num_attention_heads",)
_LIKE_LLAMA = ModelFamily({"qkv_proj": _BLOCK, "gate_up_fused_proj": _HALVES})
_DEEPSEEK = ModelFamily(
    {"kv_b_proj": _BLOCK, "lm_head": _BLOCK},
    _QUERY_HEADS,
    whole=("e_score_correction_bias",),
    partial=("eh_proj",),
    zeroes_padding=True,
)
_BLOOM_SLICES = Flaw(
    lambda config: config.slow_but_exact and config.pretraining_tp > 1,
    "with slow_but_exact it never adds up the ranks' products",
    "Set slow_but_exact=False.",
)
_GEMMA_BIAS = Flaw(
    lambda config: config.attention_bias,
    "with attention_bias it has biases only when it is split",
    "Set attention_bias=False, which is the model of degree 1.",
)
_QWEN_BIAS = Flaw(
    lambda config: not config.no_bias,
    "with no_bias=False its MLP loses its biases when it is split",
    "Set no_bias=True, or use tensor degree 1.",
)
_YUAN_HEADS = Flaw(
    lambda config: True,
    "it cuts heads from each rank's queries and keys laid end to end, so that other features meet",
    "Use tensor degree 1.",
)

FAMILIES = {
    "bloom": ModelFamily(
        {"query_key_value": _BLOCK, "dense_h_to_4h": _BLOCK},
        _QUERY_HEADS,
        sequence=IGNORED,
        flaws=(_BLOOM_SLICES,),
    ),
    "chatglm": ModelFamily(
        {"query_key_value": _BLOCK, "dense_h_to_4h": _BLOCK}, _QUERY_HEADS, sequence=IGNORED
    ),
    "chatglm_v2": ModelFamily(
        {"query_key_value": _queries_keys_values, "dense_h_to_4h": _HALVES},
        ("num_attention_heads", "multi_query_group_num"),
        sequence=ANY_LENGTH,
    ),
    "deepseek_v2": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK,
    "gemma": ModelFamily(reshards=True, flaws=(_GEMMA_BIAS,)),
    "gpt": ModelFamily({"qkv_proj": _BLOCK}, _QUERY_HEADS),
    "jamba": ModelFamily(sequence=IGNORED, zeroes_padding=True),
    "llama": replace(_LIKE_LLAMA, reshards=True, has_ring=True),
    "mistral": ModelFamily(sequence=IGNORED, zeroes_padding=True),
    "mixtral": ModelFamily(),
    "opt": ModelFamily(heads=_QUERY_HEADS, sequence=IGNORED),
    "qwen": ModelFamily(
        {"c_attn": _THIRDS, "gate_up_fused_proj": _HALVES}, _QUERY_HEADS, flaws=(_QWEN_BIAS,)
    ),
    "qwen2": _LIKE_LLAMA,
    "qwen2_moe": _LIKE_LLAMA,
    "yuan": ModelFamily(flaws=(_YUAN_HEADS,)),
}


def family_of(config: Any) -> ModelFamily | None:
    return FAMILIES.get(getattr(config, "model_type", ""))
