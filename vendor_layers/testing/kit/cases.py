"""What the kit runs: every subject, in each of its variants and dtypes."""

from __future__ import annotations

from typing import NamedTuple

Variants = dict[str, tuple[str, ...]]
FLOATS = ("float64", "float32", "float16", "bfloat16")
DTYPES = (*FLOATS, "int32", "int64")

SWEEP, RANDOM = "sizes_of_", "random"  # the variants of a subject that has a family
HUGE = "huge"  # too large to repeat in every call variant
_SLOW = (RANDOM, HUGE, "many", "wide", "long", "large_weight")
ROUNDED = "bfloat16_matmul"  # under that precision
QUICK, USUAL, THOROUGH = "quick", "usual", "thorough"  # efforts

_LINEAR = (
    *("plain", "no_bias", "four_axes", "narrow", "frozen_input", "frozen_weight", "strided"),
    *("empty", "accumulated", "recomputed", "auto_cast", "bfloat16_matmul"),
    *("sliced", "frozen_bias", "inference", "updated", "interleaved", "nan", "wide", "long"),
)
_SPLIT = (*_LINEAR, "fused_bias", "uneven_features")
_COLUMN = (*_SPLIT, "gather_output", "fused_parts", "replicated_heads", "fused_accumulation")
_ROW = (*_SPLIT, "whole_input")
_SEQUENCE = ("uneven_sequence", "one_token")
_COLLECTIVE = (
    *("plain", "large", "strided", "empty", "vector", "extremes", "many", HUGE),
    *(f"{SWEEP}width", RANDOM),
)
_PRODUCT = (
    *("plain", "square", "one_row", "graded", "tiny", "large", "positive", "sparse", "overflow"),
    *("large_weight", HUGE, f"{SWEEP}rows", f"{SWEEP}inner", f"{SWEEP}columns", RANDOM),
)
_FUSED = (*_PRODUCT, "transposed")

LINEARS: Variants = {
    "Linear": (*_LINEAR, "one_row"),
    "ColumnParallelLinear": _COLUMN,
    "RowParallelLinear": _ROW,
    "ColumnSequenceParallelLinear": _COLUMN + _SEQUENCE,
    "RowSequenceParallelLinear": _ROW + _SEQUENCE,
}
VOCABULARY: Variants = {
    "VocabParallelEmbedding": ("plain", "uneven", "int32", "wide", "long", "updated"),
    "ParallelCrossEntropy": (
        *("plain", "uneven", "smoothed", "large", "strided", "shifted", "masked", "ignored_nan"),
        *("nan", "infinite", "other_ignore_index", "wide", "long"),
    ),
    "parallel_cross_entropy": (
        *("plain", "large", "strided", "shifted", "masked", "ignored_nan", "nan", "infinite"),
        *("wide", "long"),
    ),
    "parallel_matmul": (
        *("plain", "uneven", "gathered", "sequence_parallel", "strided", "sliced", "two_axes"),
        *("bias", "gathered_bias", "upright", "upright_gathered_bias", "frozen_input"),
        *("frozen_weight", "updated", "interleaved", "nan", "wide", "long"),
    ),
}
COLLECTIVES: Variants = {
    "all_reduce": (
        *(*_COLLECTIVE, "max", "min", "started", "scalar", "overwrite", "two_started"),
        *("extremes_max", "extremes_min", "negative_max", "positive_min"),
    ),
    "all_gather": (*_COLLECTIVE, "uneven", "lopsided", "lopsided_started", "two_started"),
    "reduce_scatter": (
        *(*_COLLECTIVE, "uneven", "started", "lopsided", "uneven_started", "two_started"),
    ),
    "broadcast": (*_COLLECTIVE, "scalar", "first_source"),
    "all_to_all": (
        *(*_COLLECTIVE, "uneven", "lopsided", "uneven_stated", "lopsided_started", "two_started"),
    ),
    "send": (*_COLLECTIVE, "scalar", "backwards"),
    "start_transfers": (*_COLLECTIVE, "scalar", "backwards", "both_ways", "two_started"),
}
INTEGERS: Variants = {"gather_integers": ("plain",)}
NOTES: Variants = {"post_note": ("plain",)}
# A backend's methods, called directly: the layers reach only some of what each must do.
PRODUCTS: Variants = {
    "matmul": (
        *(*_PRODUCT, "no_bias", "transposed", "transposed_a", "transposed_both"),
        *("one_row_transposed", "bfloat16_matmul", "after_bfloat16_matmul"),
    ),
    "matmul_operand": ("bfloat16_matmul",),
    "all_gather_matmul": _FUSED,
    "matmul_reduce_scatter": _FUSED,
    "matmul_all_reduce": _FUSED,
    "fused_matmul_bias": _PRODUCT,
    "accumulate_weight_gradient": (*_PRODUCT, "float32_total"),
}
LOSS_TERMS: Variants = {
    "cross_entropy_terms": (
        *("plain", "large", "shifted", "masked", "no_targets", "disposable"),
        *(f"{SWEEP}rows", f"{SWEEP}width", RANDOM),
    )
}
WHOLE_BLOCKS: Variants = {
    "transformer_block": (
        *("plain", "every_option", ROUNDED),
        *(f"{SWEEP}length", f"{SWEEP}hidden", f"{SWEEP}inner", RANDOM),
    )
}
UPDATES: Variants = dict.fromkeys(
    ("embedding_gradient", "sum_of_squares", "adamw"),
    ("plain", "other", f"{SWEEP}rows", f"{SWEEP}width", RANDOM),
)
BLOCKS: Variants = dict.fromkeys(
    ("attention_block", "attention_block_gradients"),
    (
        *("plain", "causal", "scaled", "wider_values", "blind_queries", "causal_mask", "bias"),
        *("lowest_bias", "documents", "window", "dropout"),
        *(f"{SWEEP}queries", f"{SWEEP}keys", RANDOM),
    ),
)
DECODING: Variants = {
    "decoder": (
        *("plain", "unaligned_biased", "normed_windowed_gelu", "adapted_biased", "nan", "many"),
        *("experts", "experts_shared_adapted", "bfloat16", "bfloat16_experts_unaligned"),
        *("int8", "int8_unaligned", "int8_experts_adapted", "int8_nan", "int8_many"),
        *("nf4", "nf4_unaligned_adapted", "nf4_experts_shared", "nf4_biased_many"),
        *("windowed_long", "nf4_long", RANDOM),
    ),
    "choose_tokens": ("greedy", "drawn", "not_finite"),
}
MAPPINGS: Variants = {
    "copy_to_tensor_model_parallel_region": ("plain",),
    "reduce_from_tensor_model_parallel_region": ("plain",),
    "scatter_to_tensor_model_parallel_region": ("plain", "uneven"),
    "gather_from_tensor_model_parallel_region": ("plain", "uneven"),
    "scatter_to_sequence_parallel_region": ("plain", "uneven"),
    "gather_from_sequence_parallel_region": ("plain", "uneven"),
    "reduce_scatter_to_sequence_parallel_region": ("plain", "uneven"),
}
# Each on a mesh of its own, in which that axis has the tensor degree.
AXES: Variants = dict.fromkeys(
    ("context_parallel", "expert_parallel", "pipeline_parallel", "tp_2d"), ("plain", "uneven")
)
AXES["pipeline_parallel"] += ("ragged", "frozen", "dualpipev")
AXES["context_parallel"] += ("ring", "ring_uneven", "ring_documents", "ring_window", "ring_mask")
AXES["expert_parallel"] += ("all_gather", "adapted")


class Case(NamedTuple):
    subject: str
    variant: str
    dtype: str

    def __str__(self) -> str:
        return "-".join(self)

    @property
    def is_slow(self) -> bool:
        return self.variant in _SLOW or self.variant.startswith(SWEEP) or "_long" in self.variant


def _dtypes(subject: str, variant: str) -> tuple[str, ...]:
    if variant in ("auto_cast", "float32_total"):
        return ("float16", "bfloat16")
    if variant.endswith("bfloat16_matmul") or subject in UPDATES | DECODING:
        return ("float32",)
    if subject in WHOLE_BLOCKS:
        return ("float32",)
    if subject in COLLECTIVES and variant in (HUGE, "many"):  # a dtype of each width
        return ("float32", "bfloat16", "int64") if variant == HUGE else ("float32",)
    if variant == HUGE and subject.endswith("_norm"):
        return ("float32", "bfloat16")
    if subject in AXES:  # several roundings in a row would exceed float16's tolerance
        return ("float32", "bfloat16")
    if subject in INTEGERS | NOTES:
        return ("int64",)
    if subject in (*LOSS_TERMS, "parallel_cross_entropy"):  # the core widens 16-bit logits
        return ("float64", "float32")
    return DTYPES if subject in COLLECTIVES else FLOATS


def all_cases() -> list[Case]:
    from vendor_layers import ops  # here, since it imports Paddle

    subjects = COLLECTIVES | INTEGERS | NOTES | MAPPINGS | PRODUCTS | LOSS_TERMS | UPDATES
    subjects |= LINEARS | VOCABULARY | WHOLE_BLOCKS
    for name, declared in ops.declarations().items():
        subjects[name] = (*declared.variants, *[ROUNDED] * declared.may_round)
        if declared.family:
            subjects[name] += (*(SWEEP + axis for axis in declared.family.axes), RANDOM)
    subjects |= BLOCKS | DECODING | AXES
    return [
        Case(subject, variant, dtype)
        for subject, variants in subjects.items()
        for variant in variants
        for dtype in _dtypes(subject, variant)
    ]
