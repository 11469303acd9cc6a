"""Anything that the kit can call on samples: an operation, a backend's method or a collective."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vendor_layers.ops.declaration import TOLERANCES, Draw, Family, Reference, Sample


class PerRank(list[np.ndarray]):
    """An argument that differs between ranks. Each passes its own; the reference gets all."""


@dataclass(frozen=True)
class Subject:
    """The attributes that an `Operation` has too mean the same here.

    Attributes:
        function: Takes a sample's arguments as tensors. None means that the backend declined.
        allowance: From a sample's arguments, the error allowed in each value of each output.
            It replaces `tolerances`, and asks for each NaN to be just where the reference has it.
        communicates: All ranks make each call together. Otherwise they share the calls out.
        replicated: The outputs that must be bit-equal between the ranks.
        overwrites: From a sample's arguments, the names of those that the call may change.
        counted: Whether it is the backend's only when `Selection.calls` says so.
        rounds: How often to sweep the sizes, each time with other options.
    """

    name: str
    function: Callable[..., Any]
    sample: Callable[[str, Draw], Sample]
    reference: Callable[..., Reference]
    family: Family | None = None
    non_finite: Collection[str] = ()
    statistics: Collection[int] = ()
    tolerances: Mapping[str, float] = field(default_factory=TOLERANCES.copy)
    allowance: Callable[..., Any] | None = None
    differentiable: bool = True
    communicates: bool = False
    replicated: Collection[int] = ()
    overwrites: Callable[..., Collection[str]] = lambda **arguments: ()
    counted: bool = True
    rounds: int = 1


def arrays_of(sample: Sample, rank: int) -> dict[str, np.ndarray]:
    """The arguments that become this rank's tensors."""
    mine = {n: v[rank] if isinstance(v, PerRank) else v for n, v in sample.arguments.items()}
    return {name: value for name, value in mine.items() if isinstance(value, np.ndarray)}


def replaced(sample: Sample, **arguments: Any) -> Sample:
    return dataclasses.replace(sample, arguments={**sample.arguments, **arguments})


def changed(
    sample: Sample, names: Collection[str], change: Callable[[np.ndarray], np.ndarray]
) -> Sample:
    """With `change` applied to these arguments, on every rank."""

    def of(value: Any) -> Any:
        return PerRank(map(change, value)) if isinstance(value, PerRank) else change(value)

    return replaced(sample, **{name: of(sample.arguments[name]) for name in names})
