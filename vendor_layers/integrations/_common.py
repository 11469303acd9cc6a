"""Refusals that several patches share."""

from __future__ import annotations

from paddle import Tensor

from vendor_layers.backend import Refusal
from vendor_layers.errors import UsageError
from vendor_layers.mpu.functional import sequence_length_of
from vendor_layers.resolver import resolve


def fall_back(subject: str, refusal: Refusal) -> None:
    """Record that a patched function runs the library's own code for this call."""
    resolve().fallbacks.record(subject, refusal)


def require_even_sequence(x: Tensor, degree: int) -> None:
    length = sequence_length_of(x) if x.ndim != 1 else x.shape[0]
    if length % degree:
        raise UsageError(
            f"Paddle's sequence parallel needs equal shares, but {length} rows (the sequence, or "
            f"batch size times sequence) do not divide among {degree} ranks. Pad the sequence to "
            f"a multiple of {degree}."
        )
