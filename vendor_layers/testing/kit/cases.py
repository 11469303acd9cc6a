"""What the kit runs: every subject, in each of its variants and dtypes."""

from __future__ import annotations

from typing import NamedTuple

Variants = dict[str, tuple[str, ...]]
FLOATS = ("float64", "float32", "float16", "bfloat16")
DTYPES = (*FLOATS, "int32", "int64")

_LINEAR = (
    *("plain", "no_bias", "four_axes", "narrow", "frozen_input", "frozen_weight", "strided"),
    *("empty", "accumulated", "recomputed", "auto_cast", "bfloat16_matmul"),
)
_SPLIT = (*_LINEAR, "fused_bias", "uneven_features")
_COLUMN = (*_SPLIT, "gather_output", "fused_parts", "replicated_heads")
_ROW = (*_SPLIT, "whole_input")
_SEQUENCE = ("uneven_sequence", "one_token")
_COLLECTIVE = ("plain", "large", "strided", "empty")

LINEARS: Variants = {
    "Linear": (*_LINEAR, "one_row"),
    "ColumnParallelLinear": _COLUMN,
    "RowParallelLinear": _ROW,
    "ColumnSequenceParallelLinear": _COLUMN + _SEQUENCE,
    "RowSequenceParallelLinear": _ROW + _SEQUENCE,
}
VOCABULARY: Variants = {
    "VocabParallelEmbedding": ("plain", "uneven"),
    "ParallelCrossEntropy": ("plain", "uneven", "smoothed", "large"),
    "parallel_matmul": ("plain", "uneven", "gathered", "sequence_parallel"),
}
COLLECTIVES: Variants = {
    "all_reduce": (*_COLLECTIVE, "max", "min", "started"),
    "all_gather": (*_COLLECTIVE, "uneven"),
    "reduce_scatter": (*_COLLECTIVE, "uneven", "started"),
    "broadcast": _COLLECTIVE,
    "all_to_all": (*_COLLECTIVE, "uneven"),
    "send": _COLLECTIVE,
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


class Case(NamedTuple):
    subject: str
    variant: str
    dtype: str

    def __str__(self) -> str:
        return "-".join(self)


def _dtypes(subject: str, variant: str) -> tuple[str, ...]:
    special = {"auto_cast": ("float16", "bfloat16"), "bfloat16_matmul": ("float32",)}
    return special.get(variant, DTYPES if subject in COLLECTIVES else FLOATS)


def all_cases() -> list[Case]:
    from vendor_layers import ops  # here, since it imports Paddle

    operations = {name: tuple(declared.variants) for name, declared in ops.declarations().items()}
    subjects = COLLECTIVES | MAPPINGS | LINEARS | VOCABULARY | operations
    return [
        Case(subject, variant, dtype)
        for subject, variants in subjects.items()
        for variant in variants
        for dtype in _dtypes(subject, variant)
    ]
