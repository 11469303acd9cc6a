"""What a `ranks` mark asks for."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pytest

from vendor_layers.core.layout import whole_number
from vendor_layers.errors import UsageError

HELP = (
    "ranks(*counts, tensor=None, initialize=True, emulate=None, devices=None, retrofit=False, "
    "env=None, timeout=300): run the test on every rank of a job of each size"
)
RANK_PLUGIN = "vendor_layers_rank"
PARAMETER = "vendor_layers_case"
Variables = Mapping[str, str]


@dataclass(frozen=True)
class Launch:
    """Neighbouring cases with equal launches share their processes."""

    ranks: int
    emulate: str | None
    devices: Sequence[int] | None
    retrofit: bool
    env: Variables | Callable[[], Variables] | None


@dataclass(frozen=True)
class RankCase:
    launch: Launch
    initialize: bool
    tensor: int
    timeout: float

    def __str__(self) -> str:
        launch = self.launch
        tensor = None if self.tensor == launch.ranks else f"tensor{self.tensor}"
        return "-".join(filter(None, [f"ranks{launch.ranks}", tensor, launch.emulate]))


def _cases(
    *counts: int,
    tensor: int | None = None,
    initialize: bool = True,
    emulate: str | None = None,
    devices: Sequence[int] | None = None,
    retrofit: bool = False,
    env: Any = None,
    timeout: float = 300,
) -> list[RankCase]:
    if not counts:
        raise UsageError("Give a number of ranks, as in @pytest.mark.ranks(2, 3).")
    for count in counts:
        ranks = whole_number("A number of ranks", count)
        if tensor is not None and ranks % whole_number("tensor", tensor):
            raise UsageError(f"tensor={tensor} does not divide {ranks} ranks.")
    launches = [Launch(count, emulate, devices, retrofit, env) for count in counts]
    return [RankCase(launch, initialize, tensor or launch.ranks, timeout) for launch in launches]


def case_of(item: pytest.Item | None) -> RankCase | None:
    return getattr(getattr(item, "callspec", None), "params", {}).get(PARAMETER)


def cases_of(test: pytest.Item) -> list[RankCase]:
    """From all the marks of the nearest node that has any: the test, its class or its module."""
    marks = list(test.iter_markers_with_node("ranks"))
    nearest = [mark for node, mark in marks if node is marks[0][0]]
    try:
        return [case for mark in nearest for case in _cases(*mark.args, **mark.kwargs)]
    except (TypeError, UsageError) as error:
        pytest.fail(f"The ranks mark of {test.name} is wrong: {error} Usage: {HELP}", pytrace=False)
