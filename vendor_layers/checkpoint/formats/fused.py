"""Fused layers whose library did not say how it splits them. Their shards fit one degree only."""

from __future__ import annotations

import re

from vendor_layers.checkpoint.formats.stored import Contents, Stored, some
from vendor_layers.errors import CheckpointError

FUSED_NAME = re.compile(r"qkv|query_key_value|c_attn|w_pack|gate_up|up_gate|h_to_4h|^kv_", re.I)
# PaddleNLP's Qwen and ChatGLM2, for checkpoints that do not say whether they know the parts.
_SPLIT_BY_PART = re.compile(
    r"\.attn\.c_attn\.|encoder\.layers\.\d+\.(self_attention\.query_key_value|mlp\.dense_h_to_4h)\."
)
_REMEDY = (
    "Load it at the degree of its save, into a model that declares the parts, and save again. "
    "retrofit() declares those of PaddleNLP; for others use "
    "mpu.set_tensor_model_parallel_attributes."
)


def has_fused_name(name: str) -> bool:
    return any(FUSED_NAME.search(layer) for layer in name.split(".")[-2:-1])


def may_hide_parts(stored: Stored) -> bool:
    """Whether it is recorded as one block, by a save that did not vouch for that."""
    is_block = len(stored.layout.parts) == 1 and stored.layout.granularity == 1
    return is_block and has_fused_name(stored.name) and not stored.has_known_parts


def fits_one_degree(stored: Stored) -> bool:
    if stored.has_known_parts is None:
        return may_hide_parts(stored) and bool(_SPLIT_BY_PART.search(stored.name))
    return not stored.has_known_parts and stored.layout.axis is not None


def require_degree(contents: Contents, stored: Stored, degree: int) -> None:
    if degree != stored.degree and fits_one_degree(stored):
        raise CheckpointError(
            f"{stored.name} in {contents.folder} is a fused layer, saved at degree {stored.degree} "
            f"without its parts, so its values would be out of order at degree {degree}. {_REMEDY}"
        )


def check_new_degree(contents: Contents, degree: int) -> list[str]:
    """For commands that have no model to ask. Raises what is sure, and returns the warnings."""
    tensors = contents.tensors["model"].values()
    for stored in tensors:
        require_degree(contents, stored, degree)
    unsure = [s.name for s in tensors if may_hide_parts(s) and s.degree not in (1, degree)]
    warning = (
        f"{contents.folder} does not say whether the layouts of {some(unsure)} have all their "
        "fused parts. Each is taken as one block, which is wrong if its model cuts every rank's "
        f"output into parts. In that case: {_REMEDY}"
    )
    return [warning] if unsure else []
