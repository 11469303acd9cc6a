"""From whole rows of ids to what this rank's layers take."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from vendor_layers import mpu, ops
from vendor_layers.errors import UsageError
from vendor_layers.models.config import Config
from vendor_layers.ops.attention import segments

IGNORED = -100


@dataclass
class Inputs:
    """One micro-batch, or one step of decoding.

    Attributes:
        ids, targets: This context rank's `[batch, tokens]`. A target is the token that follows.
        tables: cos and sin for each of the configuration's ropes, at attention's positions.
        hidden: Attention's `segment_ids` or `mask`.
        count: How many targets the whole rows have that are not ignored.
        is_real: For experts, like `ids`: 0 for padding, and otherwise 1. None if none is known.
    """

    ids: Tensor
    tables: list[tuple[Tensor, Tensor]]
    hidden: dict[str, Tensor] = field(default_factory=dict)
    caches: Sequence[ops.KeyValueCache] | None = None
    targets: Any = None
    count: Any = None
    is_real: Tensor | None = None


def to_device(values: np.ndarray, dtype: Any = None) -> Tensor:
    """A blocking copy would make the host wait for an accelerator."""
    x, device = paddle.to_tensor(values, dtype, paddle.CPUPlace()), paddle.get_device()
    return x if device == "cpu" else x.to(device, blocking=False)


def rotary_tables(
    config: Config, positions: np.ndarray, lengths: np.ndarray
) -> list[tuple[Tensor, Tensor]]:
    dtype = paddle.get_default_dtype()
    tables = (rope.tables(config.head_width, positions, lengths) for rope in config.ropes)
    return [(to_device(cos, dtype), to_device(sin, dtype)) for cos, sin in tables]


def _rows(name: str, rows: Any, like: Tensor | None = None) -> Any:
    """A tensor as it is, and anything else as an array."""
    try:
        rows = rows if isinstance(rows, Tensor) else np.asarray(rows)
    except ValueError as error:
        raise UsageError(f"The rows of {name} differ in length. Pad them, or pack them.") from error
    is_whole = (
        rows.dtype in segments.INTEGERS if isinstance(rows, Tensor) else rows.dtype.kind in "iu"
    )
    shape = list(rows.shape)
    if not is_whole or len(shape) != 2 or 0 in shape or (like is not None and shape != like.shape):
        wanted = "[batch, sequence]" if like is None else f"the shape of the ids, {like.shape}"
        raise UsageError(f"{name} must be integers of {wanted}, not {rows.dtype} of {shape}.")
    return rows


def _tensor(name: str, rows: Any, like: Tensor | None = None) -> Tensor:
    rows = _rows(name, rows, like)
    return rows.astype("int64") if isinstance(rows, Tensor) else to_device(rows.astype(np.int64))


def _is_real(labels: Tensor, to_the_end: np.ndarray) -> Tensor:
    """Padding is what follows a document's last label that counts. No loss depends on it.

    `to_the_end` has the tokens of each one's document from it on. Nothing waits for the device.
    """
    counts = (labels != IGNORED).astype("float32").flatten()
    totals, places = counts.cumsum(0), np.arange(counts.shape[0]).reshape(labels.shape)
    at_the_end = paddle.gather(totals, to_device((places + to_the_end - 1).ravel(), "int64"))
    return (at_the_end - totals + counts > 0).astype("int32").reshape(labels.shape)


def of_rows(config: Config, ids: Any, labels: Any = None, segment_ids: Any = None) -> Inputs:
    ids = _tensor("ids", ids)
    batch, length = ids.shape
    if length < (ranks := mpu.get_attention_group().nranks):
        raise UsageError(
            f"{ranks} ranks share each row, so it needs at least {ranks} tokens, not {length}."
        )
    own = mpu.get_attention_positions(length)
    share, hidden = slice(own.start, own.stop), {}
    positions, lengths = np.arange(length)[None], np.full((1, length), length)
    if segment_ids is not None:
        marks = np.asarray(_rows("segment_ids", segment_ids, ids)).astype(np.int64)
        documents = segments.documents_of(marks)
        starts = documents.offsets[:-1].repeat(documents.lengths)
        positions = (np.arange(marks.size) - starts).reshape(marks.shape)
        lengths = np.repeat(documents.lengths, documents.lengths).reshape(marks.shape)
        hidden["segment_ids"] = segments.on_host(marks[:, share].copy())
    tables = rotary_tables(config, positions[:, share], lengths[:, share])
    inputs = Inputs(mpu.get_batch_on_this_cp_rank(ids), tables, hidden)
    if labels is not None:
        end = paddle.full([batch, 1], IGNORED, "int64")
        labels = _tensor("labels", labels, ids)
        targets = paddle.concat([labels, end], axis=1)[:, 1:].contiguous()
        if config.num_experts:
            inputs.is_real = mpu.get_batch_on_this_cp_rank(_is_real(labels, lengths - positions))
        if segment_ids is not None:  # nothing predicts the first token of a document
            is_last = to_device(positions + 1 == lengths)
            targets = paddle.where(is_last, paddle.full_like(targets, IGNORED), targets)
        inputs.targets = mpu.get_batch_on_this_cp_rank(targets)
        inputs.count = (targets != IGNORED).astype("float32").sum()
    return inputs
