"""Checks of an accelerator's values, whose verdicts are read when the host has to wait anyway.

In training that is just before an update. Until then a check is a small tensor on the device.
"""

from __future__ import annotations

import atexit
from collections.abc import Callable, Hashable

import paddle
from paddle import Tensor

Complaint = Callable[[list[int]], Exception]
_pending: dict[Hashable, tuple[Tensor, Complaint]] = {}
_is_attended = _has_settled = False


def attend() -> None:
    """Promise that `settle` will be called before every update."""
    global _is_attended
    _is_attended = True
    atexit.register(settle)  # for a program that records gradients and never updates


def may_defer(x: Tensor) -> bool:
    return _is_attended and not x.place.is_cpu_place()


def has_settled() -> bool:
    """Whether this process has come as far as an update, which one that only infers never does."""
    return _has_settled


def check(key: Hashable, evidence: Tensor, complaint: Complaint) -> None:
    """Have `settle` raise `complaint(evidence)`, unless its first value is 0.

    The evidence of checks with one `key` is merged by taking each value's maximum.
    """
    evidence = evidence.astype("int64").reshape([-1])
    if key in _pending:
        evidence = paddle.maximum(evidence, _pending[key][0])
    _pending[key] = evidence, complaint


def failure_flag() -> Tensor:
    """One float32, which is 0 if `settle` would raise nothing."""
    firsts = [evidence[:1].astype("float32") for evidence, _ in _pending.values()]
    return paddle.add_n(firsts) if firsts else paddle.zeros([1], "float32")


def dismiss() -> None:
    """After `failure_flag` was read as 0."""
    global _has_settled
    _has_settled = True
    _pending.clear()


def settle() -> None:
    checks = list(_pending.values())
    dismiss()
    for evidence, complaint in checks:
        if (values := evidence.tolist())[0]:
            raise complaint(values)
