"""A chosen backend at work: dispatch to its operations, and its communicators."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from vendor_layers.backend import FUSED_COLLECTIVES, OPERATIONS, Backend, Device, Refusal
from vendor_layers.backend.contract import ATTENTION_BLOCKS
from vendor_layers.comm import Communicator, mailboxes
from vendor_layers.errors import BackendError, UnsupportedError, UsageError
from vendor_layers.paddle_internals.groups import Group
from vendor_layers.resolver.fallbacks import Fallbacks
from vendor_layers.resolver.registry import ProbeVerdict

NO_ANSWER = Refusal("the backend returned None", "It should return a result or a Refusal.")
_LATER = (*ATTENTION_BLOCKS, "transformer_block")  # than some backends were written


class _Implementations(dict[str, str | Refusal | None]):
    """What `Backend.implementation` answers, also for an operation that is declared later."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.kernels: dict[str, Callable[..., Any]] = {}
        for name in OPERATIONS:
            self.__missing__(name)

    def __missing__(self, name: str) -> str | Refusal | None:
        # A backend is not asked about an operation that it has never heard of.
        kernel = getattr(self._backend, name, None)
        if name in _LATER and getattr(kernel, "__func__", None) is getattr(Backend, name):
            kernel = None
        self[name] = answer = None if kernel is None else self._backend.implementation(name)
        if kernel is not None and isinstance(answer, str):
            self.kernels[name] = kernel
        return answer


class Dispatcher:
    """Everything decided for one device.

    Attributes:
        implementations: For each operation, what `Backend.implementation` answered.
        has_matmuls: Whether the backend has a matmul, plain or fused with a collective.
        calls: How often the backend's own implementation of each operation has run.
        choices: How often the core has chosen a method, by subject, method and reason.
        kernels: The backend's method for each operation that it implements.
        closings: How often the communicators have been closed.
    """

    def __init__(
        self, device: Device, backend: Backend, verdicts: list[ProbeVerdict], fallbacks: Fallbacks
    ) -> None:
        self.device = device.type
        self.device_index = device.index
        self.backend = backend
        self.verdicts = verdicts
        self.fallbacks = fallbacks
        self.implementations = _Implementations(backend)
        self.has_matmuls = any(self.implementations[n] for n in ("matmul", *FUSED_COLLECTIVES))
        self.training_refusal = backend.training_refusal()
        self.calls: Counter[str] = Counter()
        self.choices: Counter[tuple[str, str, str]] = Counter()
        self.communicators: dict[Group, Communicator] = {}
        self.closings = 0
        self.kernels = self.implementations.kernels

    def __deepcopy__(self, memo: dict[int, Any]) -> Dispatcher:
        return self  # copies of a layer share their process's backend

    def attempt(self, operation: str, *arguments: Any) -> Any:
        """The backend's result, or None if the caller must take the portable path."""
        kernel = self.kernels.get(operation)
        if kernel is None:
            answer = self.implementations[operation]
            if isinstance(answer, str):  # asked just now
                return self.attempt(operation, *arguments)
            return None if answer is None else self.refused(operation, answer)
        if (result := kernel(*arguments)) is None or isinstance(result, Refusal):
            return self.refused(operation, result)
        self.calls[operation] += 1
        return result

    def refused(self, operation: str, refusal: Refusal | None) -> Any:
        """Record what a kernel has returned in place of a result. It gives None."""
        self.fallbacks.record(operation, refusal or NO_ANSWER)

    def decline(self, operation: str, refusal: Refusal) -> None:
        """Record that the core keeps a call from the backend, if the backend would have run it."""
        if self.implementations[operation] is not None:
            self.fallbacks.record(operation, refusal)

    def require_training(self) -> None:
        if refusal := self.training_refusal:
            raise UnsupportedError(
                f"This {self.device} cannot train: {refusal.reason}. {refusal.remedy}".strip()
            )

    def communicator(self, group: Group) -> Communicator:
        """The group's collectives. The first call waits for every member."""
        comm = self.communicators.get(group)
        if comm is None:
            if group.rank < 0:
                raise UsageError(
                    f"This process is not one of the group's ranks {group.ranks}. "
                    "Pass the group that it belongs to."
                )
            self._check_agreement(group)
            comm = self.backend.communicator(group)
            if comm.fallback is not None:
                self.fallbacks.record("collectives", comm.fallback)
            self.communicators[group] = comm
        return comm

    def close_communicators(self) -> None:
        self.closings += 1
        while self.communicators:
            self.communicators.popitem()[1].close()

    def _check_agreement(self, group: Group) -> None:
        choice = f"backend {self.backend.name} on {self.device}"
        if fused := [name for name in FUSED_COLLECTIVES if name in self.kernels]:
            choice += " with " + ", ".join(f"{n} ({self.implementations[n]})" for n in fused)
        if self.backend.regathers:
            choice += ", gathering again in backward"
        choices = mailboxes.exchange(group, "the group's first collective", choice)
        if len(set(choices)) > 1:
            sides = "".join(f"\n  rank {r}: {c}" for r, c in zip(group.ranks, choices, strict=True))
            raise BackendError(
                f"The ranks chose differently:{sides}\nGive every rank the same packages and "
                "variables; `vendor-layers explain` on each host shows why they differ."
            )
