"""One case on one rank: its inputs, and the record of what was compared."""

from __future__ import annotations

import functools
import hashlib
import math
from collections import Counter
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from vendor_layers import mpu
from vendor_layers.mesh.team import Team
from vendor_layers.ops.declaration import TOLERANCES
from vendor_layers.resolver import resolve
from vendor_layers.resolver.selection import NO_ANSWER
from vendor_layers.tensors.kinds import dtype_name
from vendor_layers.testing.kit.cases import Case


class NotApplicable(Exception):
    """The case does not exist on this device. Every rank raises it alike."""


def rounded(values: np.ndarray, dtype: str) -> np.ndarray:
    """The nearest values that `dtype` holds, in float64."""
    if dtype != "bfloat16":
        return values.astype(dtype).astype(np.float64)
    bits = values.astype(np.float32).view(np.uint32)
    return ((bits + 0x8000) & 0xFFFF0000).view(np.float32).astype(np.float64)


@functools.lru_cache(maxsize=64)
def _draw(shape: tuple[int, ...], seed: tuple[int, ...], dtype: str, scale: float) -> np.ndarray:
    spread = 1000 if dtype.startswith("int") else scale
    return rounded(np.random.default_rng(seed).standard_normal(shape) * spread, dtype)


def to_array(x: Tensor) -> np.ndarray:
    x = x.detach().cpu()
    return (x.astype("float32") if x.dtype == paddle.bfloat16 else x).numpy().astype(np.float64)


class Trial:
    """A mismatch is recorded, not raised, so that the ranks stay in step."""

    def __init__(self, case: Case) -> None:
        self.subject, self.variant, self.dtype = case
        self.selection = resolve()
        self.degree = mpu.get_tensor_model_parallel_world_size()
        self.rank = mpu.get_tensor_model_parallel_rank()
        self.tolerance = TOLERANCES.get(self.dtype, 0.0)
        self.worst = 0.0
        self.problems: list[str] = []
        self.digests: dict[str, str] = {}
        self.expected: list[str] = []
        self._draws = 0
        for kind in ("sequence", "features"):  # a case must not depend on the one before it
            Team().forget_shares(kind)
        self._calls = Counter(self.selection.calls)
        self._fallbacks = Counter(self.selection.fallbacks.counts)

    def values(self, *shape: int, scale: float = 1.0) -> np.ndarray:
        """Alike across the tensor group, and different between data replicas."""
        self._draws += 1
        return _draw(shape, (mpu.get_data_parallel_rank(), self._draws), self.dtype, scale)

    def tensor(self, values: np.ndarray, trained: bool = False, dtype: str = "") -> Tensor:
        dtype = dtype or self.dtype
        strided = self.variant == "strided" and values.ndim > 1
        stored = np.ascontiguousarray(values.T if strided else values)
        host = "float32" if dtype == "bfloat16" else dtype
        x = paddle.to_tensor(stored.astype(host), place=paddle.CPUPlace()).astype(dtype)
        x = x.to(paddle.get_device())
        if strided:
            x = x.transpose(list(range(x.ndim))[::-1])
        x.stop_gradient = not trained
        return x

    def share(self, values: np.ndarray, axis: int | None) -> np.ndarray:
        return values if axis is None else np.array_split(values, self.degree, axis)[self.rank]

    def compare(
        self,
        what: str,
        actual: Tensor | None,
        expected: np.ndarray,
        *,
        replicated: bool = False,
        dtype: str = "",
    ) -> None:
        """A replicated result must also be bit-equal between the ranks."""
        dtype = dtype or self.dtype
        if actual is None:
            self.problems.append(f"the {what} is missing")
            return
        found = dtype_name(actual.dtype), list(actual.shape)
        if found != (dtype, list(expected.shape)):
            self.problems.append(f"the {what} is {found}, not {(dtype, list(expected.shape))}")
            return
        if expected.size == 0:
            return
        values = to_array(actual)
        error = float(np.abs(values - expected).max() / (np.abs(expected).max() or 1.0))
        error = error if math.isfinite(error) else math.inf
        self.worst = max(self.worst, error)
        if error > self.tolerance:
            self.problems.append(f"the {what} is off by {error:.2g} (allowed: {self.tolerance:g})")
        if replicated:
            self.digests[what] = hashlib.sha256(values.tobytes()).hexdigest()[:16]

    def expect(self, *operations: str) -> None:
        """If the backend claims these, each must run in this case or say why it does not."""
        self.expected += operations

    def result(self) -> dict[str, Any]:
        ran = self.selection.calls - self._calls
        fallbacks = self.selection.fallbacks.counts - self._fallbacks
        explained = {subject for subject, refusal in fallbacks if refusal != NO_ANSWER}
        for operation in self.expected:
            claimed = isinstance(self.selection.implementations[operation], str)
            if claimed and not ran[operation] and operation not in explained:
                self.problems.append(
                    f"the backend claims {operation}, but it neither ran nor gave a reason"
                )
        return {
            "problems": self.problems,
            "error": self.worst,
            "digests": self.digests,
            "ran": sorted(ran),
            "fallbacks": [f"{subject}: {refusal.reason}" for subject, refusal in fallbacks],
        }
