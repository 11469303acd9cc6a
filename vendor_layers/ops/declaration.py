"""An operation's one declaration. Dispatch, `explain`, the kit and the manual read it."""

from __future__ import annotations

import math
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
Choose = Callable[..., Any]  # (*options): one of them. The first should be the most usual
Reference = tuple[Any, Callable[..., Sequence[Any]]]
_Function = TypeVar("_Function", bound=Callable[..., Any])
_NOT_OPERATIONS = (  # the other attributes of a backend
    *("accumulates_wider", "accumulates_batches"),
    *("name", "devices", "priority", "regathers", "probe", "implementation", "precision_refusal"),
    *("notes", "communicator", "layer", "recording", "release_memory", "weight_memory"),
)
_declared: dict[str, Operation] = {}


@dataclass(frozen=True)
class Sample:
    """A call. Arrays become tensors; floating ones get the dtype under test, and a gradient.

    Attributes:
        arguments: By name, in the order of the function's signature.
        constant: The arguments that get no gradient.
        wide: Those that stay in float32 when the dtype under test is narrower.
        bfloat16: Those that are bfloat16 whatever the dtype under test, if they are floating.
        by_row: Judge each row of a result against its own largest value, so that a small row
            counts as much as a large one. Its rows must be too wide to cancel by chance.
    """

    arguments: Mapping[str, Any]
    constant: Collection[str] = ()
    wide: Collection[str] = ()
    by_row: bool = False
    bfloat16: Collection[str] = ()


@dataclass(frozen=True)
class Axis:
    """A size that the kit takes from 1 to `most`.

    Attributes:
        usual: Its values while another axis varies. The first is the one that most kernels take.
    """

    usual: Sequence[int]
    most: int = 70_001


@dataclass(frozen=True)
class Family:
    """Samples of every size, with every combination of options.

    Attributes:
        sample: `sample(draw, choose, **sizes)`, where `choose(*options)` gives one of them.
        elements: `elements(**sizes)` is about how many values such a call handles.
    """

    axes: Mapping[str, Axis]
    sample: Callable[..., Sample]
    elements: Callable[..., int] = lambda **sizes: math.prod(sizes.values())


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
        family: For the kit's sweeps of sizes and its random calls.
        non_finite: The variants, besides the first, in which a NaN anywhere must show.
        may_round: Under `matmul_precision("bfloat16")`, a kernel may round the operands of its
            products, and what it keeps for backward. The kit then has a case for that.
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
    family: Family | None = None
    non_finite: Collection[str] = ()
    may_round: bool = False
    function: Callable[..., Any] = field(init=False, repr=False)

    def entry(self, function: _Function) -> _Function:
        """Declare the operation, with `function` as its public form under the sharding rule."""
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


def graded(draw: Draw, rows: int, *shape: int) -> np.ndarray:
    """For samples: values whose magnitude grows from 2^-9 to 2^6 along the first axis."""
    return np.stack([draw(*shape, scale=scale) for scale in np.geomspace(2**-9, 2**6, rows)])


def leading_axes(choose: Choose, rows: int) -> tuple[int, ...]:
    """For families: one way to lay out `rows` rows."""
    factor = next((n for n in (2, 3, 5) if rows % n == 0), 1)
    rest = rows // factor
    return choose((rows,), (factor, rest), (rest, 1, factor), () if rows == 1 else (1, rows))


def sum_to(full: np.ndarray, like: np.ndarray) -> np.ndarray:
    """For references: the gradient of `like`, from that of its broadcast."""
    full = full.sum(tuple(range(full.ndim - like.ndim)))
    return full.sum(tuple(axis for axis, n in enumerate(like.shape) if n == 1), keepdims=True)
