"""What a record holds, for one rank or for a whole job, and its translation to plain data."""

from __future__ import annotations

import dataclasses
import functools
import typing
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from vendor_layers.diagnostics.alignment.fingerprints import Fingerprint

# What a fingerprint is of. The first three come with and without `EVALUATION` before them.
DATA, INPUT, OUTPUT = "data", "input", "output"
WEIGHT, GRADIENT, UPDATE = "weight", "gradient", "update"
OF_PARAMETERS = WEIGHT, GRADIENT, UPDATE
EVALUATION = "evaluation "
# How a step ended: with an update, with one that a scaler or reducer called off, or with neither.
UPDATED, SKIPPED, OPEN = "updated", "skipped", "open"
# How a record ended. Any other text is the script's error.
RUNNING, FINISHED = "the job was killed, or is still running", "finished"
DROPOUT = "dropout"
DEFAULT_STEPS = 3
_LARGEST = 1e150  # so that no product of two overflows


@dataclass
class LayerFacts:
    """`order` sorts layers by when they finish, and `ran` is what their own code called."""

    kind: str
    caller: str
    order: list[int]
    ran: list[str] = field(default_factory=list)


@dataclass
class ParameterFacts:
    """Tied weights have several `names`. `shape` is the whole one, or only a size if unknown."""

    names: list[str]
    shape: list[int]
    layer: str
    order: list[int]
    is_split: bool = False
    has_shape: bool = True


@dataclass
class StepRecord:
    """`fingerprints` is by kind and then by name. A layer has one for each tensor of its output."""

    ending: str = OPEN
    has_padding: bool = False
    fingerprints: dict[str, dict[str, list[Fingerprint]]] = field(default_factory=dict)

    def of(self, kind: str) -> dict[str, list[Fingerprint]]:
        return self.fingerprints.get(kind, {})


@dataclass
class RunRecord:
    """One rank's record, or with `rank` at -1, that of a whole job.

    Attributes:
        job: Equal on the ranks of one job.
        began, written: When the process began and when it wrote this, in seconds since 1970.
        host: A hash of its name.
        coordinates: Where the rank lies along the axes of the mesh.
        dtypes: The floating-point types in which anything was stored or computed.
        notes: What could not be recorded.
    """

    job: str
    rank: int
    ranks: int
    began: float
    written: float
    host: str
    script: str
    paddle: str
    first_step: int
    ending: str = RUNNING
    device: str = ""
    mesh: dict[str, int] = field(default_factory=dict)
    coordinates: dict[str, int] = field(default_factory=dict)
    dtypes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    layers: dict[str, LayerFacts] = field(default_factory=dict)
    parameters: dict[str, ParameterFacts] = field(default_factory=dict)
    steps: list[StepRecord] = field(default_factory=list)


def to_data(value: Any) -> Any:
    """Without the fields that have their defaults, and with the digits that float32 has."""
    if isinstance(value, Fingerprint):
        blank = vars(_BLANK)
        return {key: _short(x) for key, x in vars(value).items() if x != blank[key]}
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {key: to_data(x) for key, x in value.items()}
    return [to_data(x) for x in value] if isinstance(value, list) else value


_BLANK = Fingerprint("")


def _short(value: Any) -> Any:
    if isinstance(value, list):
        return [_short(x) for x in value]
    return float(f"{value:.7g}") if isinstance(value, float) else value


def from_data(data: Any) -> RunRecord:
    """Raises ValueError unless every value has the type that its field declares."""
    record: RunRecord = _reader(RunRecord)(data)
    lists = (x for step in record.steps for of in step.fingerprints.values() for x in of.values())
    if not all(lists) or not -1 <= record.rank < record.ranks or record.ranks < 1:
        raise ValueError("it is not consistent")
    for step in record.steps:
        for kind, named in step.fingerprints.items():
            known = record.parameters if kind in OF_PARAMETERS else record.layers
            if not kind.endswith(DATA) and not named.keys() <= known.keys():
                raise ValueError(f"it has a {kind} of something that it does not list")
    return record


@functools.cache
def _reader(kind: Any) -> Callable[[Any], Any]:
    container = typing.get_origin(kind)
    is_class = dataclasses.is_dataclass(kind)
    expected: Any = dict if is_class else container or kind
    inner = _reader(typing.get_args(kind)[-1]) if container else repr
    hints = typing.get_type_hints(kind) if is_class else {}
    fields = {name: _reader(hint) for name, hint in hints.items()}

    def read(value: Any) -> Any:
        found = type(value)
        if found is not expected and (found, expected) != (int, float):
            raise ValueError(f"it has {value!r:.40} in place of a {expected.__name__}")
        if expected in (int, float) and not abs(value) < _LARGEST:
            raise ValueError(f"it has the number {value!r:.40}")
        if container is list:
            return [inner(x) for x in value]
        if container is dict:
            return {key: inner(x) for key, x in value.items()}
        if not is_class:
            return value
        try:
            return kind(**{name: fields[name](x) for name, x in value.items()})
        except (KeyError, TypeError) as error:
            raise ValueError(f"its fields are not those of this version ({error})") from error

    return read


def printable(text: str) -> str:
    """A name is the user's, and must not steer a terminal or break an XML file."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
