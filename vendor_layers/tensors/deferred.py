"""Checks of an accelerator's values, whose verdicts are read when the host has to wait anyway.

In training that is just before an update. Until then a check is a small tensor on the device.
"""

from __future__ import annotations

import atexit
from collections.abc import Callable, Hashable

import paddle
from paddle import Tensor

Complaint = Callable[[list[int]], Exception]


class PendingChecks:
    """`has_settled` says whether an update has come, as none does in a process that only infers."""

    def __init__(self) -> None:
        self._checks: dict[Hashable, tuple[Tensor, Complaint]] = {}
        self._is_attended = self.has_settled = False

    def attend(self) -> None:
        """Promise that `settle` will be called before every update."""
        self._is_attended = True
        atexit.register(self.settle)  # for a program that records gradients and never updates

    def may_defer(self, x: Tensor) -> bool:
        return self._is_attended and not x.place.is_cpu_place()

    def add(self, key: Hashable, evidence: Tensor, complaint: Complaint) -> None:
        """Have `settle` raise `complaint(evidence)`, unless its first value is 0.

        The evidence of checks with one `key` is merged by taking each value's maximum.
        """
        evidence = evidence.astype("int64").reshape([-1])
        if key in self._checks:
            earlier = self._checks[key][0]
            evidence = paddle.where(evidence > earlier, evidence, earlier)  # no maximum on an MLU
        self._checks[key] = evidence, complaint

    def failure_flag(self) -> Tensor:
        """One float32, which is 0 if `settle` would raise nothing."""
        firsts = [evidence[:1].astype("float32") for evidence, _ in self._checks.values()]
        return paddle.add_n(firsts) if firsts else paddle.zeros([1], "float32")

    def dismiss(self) -> None:
        """After `failure_flag` was read as 0."""
        self.has_settled = True
        self._checks.clear()

    def settle(self) -> None:
        checks = list(self._checks.values())
        self.dismiss()
        for evidence, complaint in checks:
            if (values := evidence.tolist())[0]:
                raise complaint(values)


pending_checks = PendingChecks()
