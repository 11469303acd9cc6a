"""Finds a model's own code computing with a weight that is no longer the one it was written for.

After `parallelize`, `quantize` or `lora.attach`, `layer.weight` is a shard, or codes, or lacks its
adapter. Paddle's operators offer no hook, and under `no_grad` they leave no graph. So the layer's
table of parameters notices who reads from it. What the model's code reads must reach a function of
ours that understands it, such as `parallel_matmul`, before the forward returns. Each place in the
code is followed once.
"""

from __future__ import annotations

import functools
import sys
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType, FunctionType
from typing import Any

from paddle import Tensor, nn

from vendor_layers.core import quant_formats
from vendor_layers.errors import UsageError
from vendor_layers.layers import conversion, head
from vendor_layers.layers.read_sites import read_site
from vendor_layers.mesh import records
from vendor_layers.paddle_internals.parameters import parameter_table, set_parameter_table
from vendor_layers.paddle_internals.tracing import building_graph, untraced
from vendor_layers.parallel.tensor import functional, regions
from vendor_layers.parallel.tensor.adapters import EMBEDDINGS
from vendor_layers.parallel.tensor.quantized_weight import encoding_of

_LIBRARIES = ("vendor_layers.", "paddle.")
# What is as true of codes as of their values, and what is also true of a shard.
_OF_CODES = frozenset(
    {"name", "ndim", "place", "device", "grad", "stop_gradient", "trainable", "requires_grad"}
    | {"is_distributed", "is_dist", "split_axis"}
)
_OF_VALUES = _OF_CODES | {"dtype", "shape", "size", "numel", "dim"}
_OF_BFLOAT16 = _OF_VALUES | {"astype", "cast"}


class _WatchedParameters(OrderedDict):
    """A layer's parameters.

    Attributes:
        planned: The names of those that a plan has split.
        is_used_directly: Whether the model's code has been seen computing with one.
        cleared: The places in that code which have handed their parameter to us.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.layer_name = ""
        self.planned: set[str] = set()
        self.is_used_directly = False
        self.cleared: set[tuple[Any, ...]] = set()

    def __getitem__(self, key: str) -> Any:
        parameter, reader = super().__getitem__(key), sys._getframe(1)  # noqa: SLF001
        while reader.f_code.co_name == "__getattr__" and reader.f_back is not None:
            reader = reader.f_back
        if _is_the_models(reader) and parameter is not None and not building_graph():
            _notice(self, key, parameter, reader)
        return parameter

    def objection(self, key: str, parameter: Tensor) -> str:
        """Why a plain operation on it gives a wrong result, or "" if it does not."""
        name = f"{self.layer_name}.{key}".removeprefix(".")
        opening = f"The model computes with {name} itself"
        if objection := vars(parameter).get(records.NOT_A_HEAD):
            return f"{opening}. {objection}"
        if (encoding := encoding_of(parameter)) is not None:
            return (
                f"{opening}, which quantize has turned into {encoding.kind}. Call its layer or "
                "mpu.parallel_matmul, or name the layer in quantize's skip=."
            )
        if key in self.planned:
            return (
                f"{opening}, of which the plan has left each rank a shard. For a tied head, use "
                "mpu.parallel_matmul(x, weight, tensor_parallel_output=False) or give its layer "
                "the style 'head'. Or leave the layer out of the plan."
            )
        return ""


def watch(
    named: Iterable[tuple[str, nn.Layer]], parameters: Iterable[Tensor], are_split: bool = False
) -> None:
    """Watch each of these layers that holds one of the parameters."""
    wanted = set(map(id, parameters))
    for name, layer in named:
        table = parameter_table(layer)
        if not (keys := {key for key, parameter in table.items() if id(parameter) in wanted}):
            continue
        if not isinstance(table, _WatchedParameters):
            table = _WatchedParameters(table.items())
            table.layer_name = name
            for holder in layer, vars(layer).get("_twin", layer):  # behind a vendor's class
                set_parameter_table(holder, table)
        table.planned |= keys if are_split else set()


def is_used_directly(layer: nn.Layer) -> bool:
    return getattr(parameter_table(layer), "is_used_directly", False)


def hidden_references(named: Iterable[tuple[str, nn.Layer]]) -> dict[int, str]:
    """By id, the tensors that layers keep in containers and closures, where no read can be seen."""
    usual = vars(nn.Layer())
    return {
        id(tensor): f"{name}.{attribute}".removeprefix(".")
        for name, layer in named
        for attribute, value in vars(layer).items()
        if attribute not in usual
        for tensor in _tensors_in(value, depth=2)
    }


def require_visible(
    named: Collection[tuple[str, nn.Layer]], parameters: Iterable[Tensor], taker: str
) -> None:
    hidden = hidden_references(named)
    for parameter in (parameter for parameter in parameters if id(parameter) in hidden):
        owner = next(n for n, layer in named if id(parameter) in map(id, layer.parameters(False)))
        raise UsageError(
            f"{hidden[id(parameter)]} keeps its own reference to a parameter of "
            f"{owner or 'the model'}, so {taker} cannot tell what is computed with it. Keep the "
            "layer there instead, and read the parameter from it at each use."
        )


def _tensors_in(value: Any, depth: int) -> Iterator[Tensor]:
    inner: Iterable[Any] = ()
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        inner = value.values() if isinstance(value, dict) else value
    elif isinstance(value, functools.partial):
        inner = *value.args, *value.keywords.values()
    elif isinstance(value, FunctionType):
        inner = *_captured(value), *(value.__defaults__ or ())
    for item in inner if depth else ():
        yield from _tensors_in(item, depth - 1)


def _captured(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is not assigned yet
            yield cell.cell_contents


@dataclass(eq=False)
class _Read:
    table: _WatchedParameters
    parameter: Tensor
    objection: str
    place: tuple[Any, ...]


def _is_the_models(frame: FrameType) -> bool:
    """A `TiedHead` counts, or its product would excuse another reader of the table."""
    module = str(frame.f_globals.get("__name__"))
    return not module.startswith(_LIBRARIES) or module == head.__name__


def _arguments(frame: FrameType) -> list[Any]:
    code, values = frame.f_code, frame.f_locals
    return [values.get(n) for n in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]]


def _callers(reader: FrameType) -> list[FrameType]:
    """Up to the outermost `forward`, or else the outermost method of a layer that takes tensors."""
    frames: list[FrameType] = []
    forward = method = 0
    frame: FrameType | None = reader
    while frame is not None:
        frames.append(frame)
        if frame.f_code.co_argcount and frame.f_code.co_varnames[0] == "self":
            if frame.f_code.co_name == "forward":
                forward = len(frames)
            elif not forward and _is_the_models(frame) and frame.f_code.co_name != "__init__":
                layer, *others = _arguments(frame)
                if isinstance(layer, nn.Layer) and any(isinstance(x, Tensor) for x in others):
                    method = len(frames)
        frame = frame.f_back
    return frames[: forward or method]


def _is_its_own_forward(frame: FrameType, table: _WatchedParameters) -> bool:
    """That of a backend's class, which is outside this package."""
    layer = frame.f_locals.get("self") if frame.f_code.co_name == "forward" else None
    return isinstance(layer, conversion.LINEARS + EMBEDDINGS) and parameter_table(layer) is table


def _harmless_uses(parameter: Tensor) -> frozenset[str]:
    if (encoding := encoding_of(parameter)) is None:
        return _OF_VALUES
    if encoding.kind != quant_formats.BFLOAT16:
        return _OF_CODES
    return _OF_VALUES if vars(parameter).get(records.NOT_A_HEAD) else _OF_BFLOAT16


@untraced
def _notice(table: _WatchedParameters, key: str, parameter: Tensor, reader: FrameType) -> None:
    objection = table.objection(key, parameter)
    if not objection and (key != "weight" or table.is_used_directly):
        return
    site = read_site(reader.f_code, reader.f_lasti)
    if site.uses <= _harmless_uses(parameter):
        return
    callers = _callers(reader)
    if not (callers or site.is_in_product):
        return  # such as logging, or setting its values
    if any(_is_its_own_forward(frame, table) for frame in callers):
        return
    table.is_used_directly = True
    if not objection:
        return
    if not callers:
        raise UsageError(objection)
    path = [(f.f_code.co_filename, f.f_lineno, f.f_lasti) for f in callers if _is_the_models(f)]
    is_training = getattr(callers[-1].f_locals.get("self"), "training", None)
    read = _Read(table, parameter, objection, (objection, is_training, *path))
    if isinstance(follower := getattr(sys.getprofile(), "__self__", None), _Follower):
        follower.reads.append(read)
    elif read.place not in table.cleared:
        _Follower(callers[-1], read).start()


class _Follower:
    """Sees this thread's calls until `frame` returns, and then refuses a read that is left over."""

    def __init__(self, frame: FrameType, read: _Read) -> None:
        self._frame = frame
        self._earlier: Any = sys.getprofile()
        self.reads = [read]
        self._understood: list[_Read] = []

    def start(self) -> None:
        sys.setprofile(self._see)

    @untraced
    def _see(self, frame: FrameType, event: Any, value: Any) -> None:
        if callable(self._earlier):
            self._earlier(frame, event, value)
        if event == "call":
            self._see_call(frame)
        elif event == "return" and frame is self._frame:  # also by an exception
            self._finish()

    def _see_call(self, frame: FrameType) -> None:
        is_head = frame.f_code is functional.vocabulary_split.__code__
        is_copy = frame.f_code is records.copy_marks.__code__
        if not (is_head or is_copy or frame.f_globals is vars(regions)):
            return
        for argument in _arguments(frame):
            # Only a head reads codes, and it refuses a weight that has an adapter.
            if isinstance(argument, Tensor) and (is_head or _is_only_split(argument)):
                found = [read for read in self.reads if read.parameter is argument]
                # Who gives a copy its marks has read the parameter to make that copy too.
                for read in found if is_copy else found[-1:]:
                    self.reads.remove(read)
                    self._understood.append(read)

    def _finish(self) -> None:
        sys.setprofile(self._earlier if callable(self._earlier) else None)
        if hasattr(self._earlier, "enable"):  # cProfile's
            self._earlier.enable()
        for read in self.reads:
            if read.place not in read.table.cleared:
                file, line, _ = read.place[2]
                raise UsageError(f"{read.objection} It is read at {file}:{line}.")
        for read in self._understood:
            read.table.cleared.add(read.place)


def _is_only_split(parameter: Tensor) -> bool:
    return encoding_of(parameter) is None and not vars(parameter).get(records.NOT_A_HEAD)
