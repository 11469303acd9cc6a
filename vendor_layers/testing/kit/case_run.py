"""One case on one rank: its inputs, and the record of what was compared."""

from __future__ import annotations

import hashlib
import itertools
import random
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from paddle import Tensor

from vendor_layers import mpu
from vendor_layers.comm import Communicator
from vendor_layers.ops.declaration import TOLERANCES, Draw
from vendor_layers.resolver import resolve
from vendor_layers.resolver.dispatcher import NO_ANSWER
from vendor_layers.tensors.dtypes import dtype_name
from vendor_layers.testing.kit import measure
from vendor_layers.testing.kit.arrays import drawing, rounded_to_tf32, to_array
from vendor_layers.testing.kit.cases import QUICK, THOROUGH, Case
from vendor_layers.testing.kit.causes import Cause, cause_of, summary
from vendor_layers.testing.kit.kernel_log import KernelLog, Trace
from vendor_layers.testing.kit.precision import rounds_products
from vendor_layers.testing.kit.views import DENSE, Placed


class NotApplicable(Exception):
    """The case does not exist on this device. Every rank raises it alike."""


class Finding(NamedTuple):
    call: str
    problems: list[str]


def wrong_kind(actual: object, dtype: str, shape: Sequence[int]) -> str | None:
    if not isinstance(actual, Tensor):
        return "is missing" if actual is None else f"is a {type(actual).__name__}, not a tensor"
    found, wanted = (dtype_name(actual.dtype), list(actual.shape)), (dtype, list(shape))
    return None if found == wanted else f"is {found}, not {wanted}"


class CaseRun:
    """A mismatch is recorded, not raised, so that the ranks stay in step.

    Attributes:
        running: What describes the call under way.
        call: The call in which `problems` were found.
        own_layers: The backend's own layer classes that have been built.
        cause: That of the first exception.
        in_tf32: Whether the device may round the operands of float32 products in this run.
    """

    def __init__(
        self, case: Case, effort: str, seed: int, log: KernelLog | None, in_tf32: bool = False
    ) -> None:
        self._log, self.in_tf32 = log, in_tf32
        self.cause: Cause | None = None
        self.subject, self.variant, self.dtype = case
        self.quick, self.thorough = effort == QUICK or in_tf32, effort == THOROUGH
        self.dispatcher = resolve()
        self.degree = mpu.get_tensor_model_parallel_world_size()
        self.rank = mpu.get_tensor_model_parallel_rank()
        self.tolerance = TOLERANCES.get("float16" if in_tf32 else self.dtype, 0.0)
        self.worst = 0.0
        self.problems: list[str] = []
        self.running: object = None
        self.call: str | None = None
        self.digests: dict[str, str] = {}
        self.expected: list[str] = []
        self.own_layers: Counter[str] = Counter()
        self._sizes: dict[str, int] = {}
        self._inputs: list[Placed] = []
        self._seed = [seed, zlib.crc32(str(case).encode()), mpu.get_data_parallel_rank()]
        self._shared_draws, self._private_draws = itertools.count(), itertools.count()
        self._chance = random.Random(str(self._seed))
        self._calls = Counter(self.dispatcher.calls)
        self._fallbacks = Counter(self.dispatcher.fallbacks.counts)

    def next_seed(self) -> list[int]:
        """Alike across the tensor group, and different between data replicas."""
        return [*self._seed, 0, next(self._shared_draws)]

    def next_private_seed(self) -> list[int]:
        """For what only some ranks may draw."""
        return [*self._seed, 1, next(self._private_draws)]

    def drawing(self) -> Draw:
        return drawing(self.next_seed(), self.dtype)

    def drawing_alike(self) -> Draw:
        """On every rank, data replicas included."""
        return drawing([*self._seed[:2], 2], self.dtype)

    def values(self, *shape: int, scale: float = 1.0) -> np.ndarray:
        values = self.drawing()(*shape, scale=scale)
        if self.dtype == "float32" and rounds_products(self.dispatcher.device):
            return rounded_to_tf32(values)  # a vendor's own layer may not heed Paddle's variables
        return values

    def choose(self, *options: Any) -> Any:
        return self._chance.choice(options)

    def tensor(self, values: np.ndarray, trained: bool = False, dtype: str = "") -> Tensor:
        """An input. It must hold the same values when the case ends."""
        view = {"strided": "transposed", "sliced": "sliced"}.get(self.variant, DENSE)
        placed = Placed(values, dtype or self.dtype, view)
        placed.tensor.stop_gradient = not trained
        self._inputs.append(placed)
        return placed.tensor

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
        if problem := wrong_kind(actual, dtype, expected.shape):
            self._complain(f"the {what} {problem}")
            return
        if expected.size == 0:
            return
        terms = max(expected.shape, default=1)
        tolerance = max(self.tolerance, measure.summing_tolerance(self.dtype, terms))
        allowed = tolerance * (measure.largest(expected) or 1.0)
        error, problem = measure.mismatch(to_array(actual), expected, allowed, dtype)
        self.note_error(error)
        if problem:
            self._complain(f"the {what} {problem}")
        if replicated:
            self.require_replicated(what, actual)

    def _complain(self, problem: str) -> None:
        self.problems.append(problem)
        self.call = self.call or (None if self.running is None else str(self.running))

    def require_replicated(self, what: str, actual: Tensor) -> None:
        values = to_array(actual)
        # The bits of a NaN mean nothing.
        held = np.where(np.isnan(values), np.nan, values) if values.dtype.kind == "f" else values
        earlier = self.digests.get(what, "").encode()
        self.digests[what] = hashlib.sha256(earlier + held.tobytes()).hexdigest()[:16]

    def note_exception(self, error: Exception) -> str:
        """The problem to report."""
        if self.cause is None:
            self.cause = cause_of(error, self.subject, self._log.read() if self._log else Trace())
        return summary(error)

    def note_error(self, error: float) -> None:
        self.worst = max(self.worst, error)

    def note_sizes(self, sizes: Mapping[str, int]) -> None:
        """Those of a call that the backend took."""
        self._sizes |= {axis: max(n, self._sizes.get(axis, 0)) for axis, n in sizes.items()}

    def report(self, finding: Finding | None) -> None:
        """Only the first is kept: the calls go from plain to unusual."""
        if finding is not None and not self.problems:
            self.call, self.problems = finding

    def is_claimed(self, operation: str) -> bool:
        return isinstance(self.dispatcher.implementations[operation], str)

    def require_claimed(self) -> None:
        if not self.is_claimed(self.subject):
            raise NotApplicable(f"the backend has no {self.subject}")

    def communicator(self) -> Communicator:
        if self.degree == 1:
            raise NotApplicable("one rank has no collectives")
        return self.dispatcher.communicator(mpu.get_tensor_model_parallel_group())

    def expect(self, *operations: str) -> None:
        """If the backend claims these, each must run in this case or say why it does not."""
        self.expected += operations

    def result(self) -> dict[str, Any]:
        ran = self.dispatcher.calls - self._calls
        fallbacks = self.dispatcher.fallbacks.counts - self._fallbacks
        explained = {subject for subject, refusal in fallbacks if refusal != NO_ANSWER}
        if not all(placed.is_intact() for placed in self._inputs):
            self._complain("an input has been overwritten")
        for operation in self.expected if self.cause is None else ():
            if self.is_claimed(operation) and not ran[operation] and operation not in explained:
                self.problems.append(
                    f"the backend claims {operation}, but it neither ran nor gave a reason"
                )
        return {
            "problems": self.problems,
            "cause": self.cause,
            "error": self.worst,
            "digests": self.digests,
            "call": self.call,
            "calls": dict(self.own_layers | ran),
            "sizes": self._sizes,
            "ran": sorted(ran),
            "fallbacks": [f"{subject}: {refusal.reason}" for subject, refusal in fallbacks],
        }
