"""A tensor's memory."""

from __future__ import annotations

from paddle import Tensor


def has_value(x: Tensor) -> bool:
    """False for a lazy parameter, and for a gradient whose memory was given back."""
    return x._is_initialized()


def shared_run(flat: Tensor, start: int, stop: int) -> Tensor:
    """`flat[start:stop]` in the same memory, on any device."""
    return flat._slice(start, stop)


def local_piece(x: Tensor) -> Tensor:
    """What this rank holds of a distributed tensor."""
    return x._local_value()


def take_over_memory(x: Tensor, source: Tensor) -> None:
    """Make `x`, for all who hold it, the values and shape of `source`."""
    x.get_tensor()._share_data_with(source.get_tensor())
