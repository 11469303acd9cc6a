"""An operation's one declaration. Dispatch, `explain`, the kit and the manual read it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, TypeVar

import numpy as np
import paddle

from vendor_layers.backend import OPERATIONS
from vendor_layers.errors import UsageError
from vendor_layers.ops.sharding import Strategy, register_sharding
from vendor_layers.resolver import resolve

# The largest error allowed, as a fraction of the largest expected value.
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 3e-3, "bfloat16": 2.4e-2}
Draw = Callable[..., np.ndarray]  # (*shape, scale=1.0): normal values that the dtype holds exactly
Reference = tuple[Any, Callable[..., Sequence[Any]]]
_Function = TypeVar("_Function", bound=Callable[..., Any])
_NOT_OPERATIONS: tuple[str, ...] = (
    "name",
    "devices",
    "priority",
    "regathers",
    "probe",
    "implementation",
)
_NOT_OPERATIONS += ("precision_refusal", "notes", "communicator", "layer")
_declared: dict[str, Operation] = {}


@dataclass(frozen=True)
class Sample:
    """A call. Arrays become tensors; floating ones get the dtype under test, and a gradient.

    Attributes:
        arguments: By name, in the order of the function's signature.
        constant: The arguments that get no gradient.
        wide: Those that stay in float32 when the dtype under test is narrower.
    """

    arguments: Mapping[str, Any]
    constant: Collection[str] = ()
    wide: Collection[str] = ()


@dataclass(eq=False)
class Operation:
    """Make one, and decorate the function that users call with its `entry`.

    That function checks its arguments and then calls the operation itself, which runs the backend's
    method of this name if it takes the call, and otherwise `portable`.

    Attributes:
        portable: On Paddle's operators. A backend's method has the same arguments.
        sharding: The rule for distributed tensors, as `register_sharding` takes it.
        variants: The names of the samples. The kit passes the tensors of "strided" as views.
        sample: `sample(variant, draw)`, where `draw(*shape, scale=1.0)` gives an array.
        reference: Takes a sample's arguments as float64 arrays. Returns the output or a tuple of
            them, and a function from their gradients to those of the floating arguments.
        statistics: The places of outputs that are at least float32 and carry no gradient.
        tolerances: By dtype, the largest error as a fraction of the largest expected value.
        function: What `entry` made.
    """

    name: str
    portable: Callable[..., Any]
    sharding: Callable[..., Sequence[Strategy]]
    variants: Sequence[str]
    sample: Callable[[str, Draw], Sample]
    reference: Callable[..., Reference]
    statistics: Collection[int] = ()
    tolerances: Mapping[str, float] = field(default_factory=TOLERANCES.copy)
    function: Callable[..., Any] = field(init=False, repr=False)

    def entry(self, function: _Function) -> _Function:
        if not self.name.isidentifier() or self.name in OPERATIONS or self.name in _NOT_OPERATIONS:
            raise UsageError(f"An operation cannot be called {self.name!r}. Choose another name.")
        self.function = entry = register_sharding(self.sharding)(function)
        _declared[self.name] = self
        OPERATIONS.append(self.name)
        return entry

    def __call__(self, *arguments: Any) -> Any:
        """Static graphs take the portable form."""
        result = resolve().attempt(self.name, *arguments) if paddle.in_dynamic_mode() else None
        return self.portable(*arguments) if result is None else result


def declarations() -> Mapping[str, Operation]:
    """Every operation, by name."""
    return MappingProxyType(_declared)


def sum_to(full: np.ndarray, like: np.ndarray) -> np.ndarray:
    """For references: the gradient of `like`, from that of its broadcast."""
    full = full.sum(tuple(range(full.ndim - like.ndim)))
    return full.sum(tuple(axis for axis, n in enumerate(like.shape) if n == 1), keepdims=True)
