"""All that a function's Python can read, kept so that a change to any of it is noticed.

Code reaches objects only from its arguments, globals and closure, through the attributes that it
names and the members of containers. So each piece of code adds its names before it first runs, and
the snapshot follows them. An object that keeps its state in C, such as an iterator, is refused.
"""

from __future__ import annotations

import dis
import functools
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from itertools import chain, repeat, starmap
from operator import and_, attrgetter, is_
from typing import Any

from paddle import Tensor, nn

from vendor_layers.backend import Refusal
from vendor_layers.decoding.allowed import is_library, is_pure_builtin
from vendor_layers.decoding.nests import is_constant
from vendor_layers.ops.cache import KeyValueCache
from vendor_layers.paddle_internals.interception import LAYER_TABLES
from vendor_layers.paddle_internals.storage import has_value

MOVE_IT = "Move that out of the replayed function."
NO_VALUES = Refusal(
    "a tensor is distributed or sparse, or has no values yet",
    "Use local tensors, and load or initialise the model first.",
)
_OTHER_CACHE = Refusal("the function uses a cache that is no argument", "Pass the cache in.")
_ABSENT = object()
# The libraries follow these on the function's behalf.
_FOLLOWED = ("forward", "function", "__wrapped__", *LAYER_TABLES)
_EFFECTS = ("STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME")
_UNTRACKED = (
    "__dict__",
    "__getattribute__",
    "__globals__",
    "__setattr__",
    "grad",
    "inplace_version",
)
_CONTAINERS = (dict, list, tuple, set, frozenset)
_PLAIN = (object, *_CONTAINERS, OrderedDict, defaultdict, types.SimpleNamespace)
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
}
_FIELD_READERS = ("member_descriptor", "getset_descriptor", "_tuplegetter")


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and is_constant(a) and repr(a) == repr(b))


def _are_same(now: list[Any], before: list[Any]) -> bool:
    is_as_long = len(now) == len(before)
    return is_as_long and (all(map(is_, now, before)) or all(map(_is_same, now, before)))


class _Probe:
    """One way of reading, over many subjects. It runs for each token, so its loops are C's."""

    def __init__(
        self,
        read: Callable[[list[Any]], Iterable[Any]],
        compare: Callable[[list[Any], list[Any]], bool] = _are_same,
    ) -> None:
        self._read, self._compare = read, compare
        self._subjects: list[Any] = []
        self._seen: list[Any] = []

    def add(self, subject: Any) -> list[Any]:
        found = list(self._read([subject]))
        self._subjects.append(subject)
        self._seen += found
        return found

    def holds(self) -> bool:
        return self._compare(list(self._read(self._subjects)), self._seen)


def _each(read: Callable[[Any], Any]) -> Callable[[list[Any]], Iterable[Any]]:
    return functools.partial(map, read)


def _all_of(read: Callable[[Any], Any]) -> Callable[[list[Any]], Iterable[Any]]:
    return lambda subjects: chain.from_iterable(map(read, filter(None, subjects)))


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # its variable is not bound yet
        return _ABSENT


@functools.lru_cache(1024)
def _is_native(kind: type) -> bool:
    """Whether it is written in C."""
    return any(
        isinstance(member, types.MethodDescriptorType | types.WrapperDescriptorType)
        and member.__objclass__ is kind
        for member in vars(kind).values()
    )


def _is_transparent(kind: type) -> bool:
    """Whether an instance's state is all in its attributes and members."""
    known = (*_PLAIN, int, float, str)
    return all(base in known or not _is_native(base) for base in kind.__mro__)


class Snapshot:
    """It keeps what it has seen alive, so that no other object takes an id of theirs.

    Attributes:
        names: The attributes that the code so far can read.
        refusal: The first reason why it is incomplete.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self.names = set(_FOLLOWED)
        self.refusal: Refusal | None = None
        self._reached: dict[int, Any] = {}
        self._owners: list[Any] = []
        self._functions: dict[int, list[types.FunctionType]] = {}  # by the id of their code
        self._entered: dict[int, set[int]] = {}  # by the id of code, the ids of its globals
        self._pending: list[tuple[Any, str]] = [(root, "an argument") for root in roots]
        self._types, self._tables = _Probe(_each(type)), _Probe(_each(vars))
        self._lengths = _Probe(_each(len), list.__eq__)
        self._members, self._values = _Probe(_all_of(iter)), _Probe(_all_of(dict.values))
        self._keys = _Probe(_each(tuple), list.__eq__)
        self._classes = _Probe(_all_of(types.MappingProxyType.values))
        self._entries = _Probe(functools.partial(starmap, dict.get))
        self._fields = _Probe(functools.partial(starmap, getattr))
        self._cells = _Probe(_each(_contents))
        self._filled = _Probe(_each(has_value))
        self._places = _Probe(_each(Tensor.data_ptr), list.__eq__)
        self._layouts = _Probe(_each(attrgetter("dtype", "shape", "strides")), list.__eq__)
        self._named = _Probe(lambda keys: map(and_, keys, repeat(self.names)), list.__eq__)
        self._probes = [probe for probe in vars(self).values() if isinstance(probe, _Probe)]
        self._settle()

    def holds(self) -> bool:
        """Whether all is as it was before the code that can read it first ran."""
        return all(probe.holds() for probe in self._probes)

    def close(self) -> None:
        """No more code will run. From now on, a new attribute of a known name is a change too."""
        for owner in self._owners:
            if not isinstance(owner, type | nn.Layer) and hasattr(owner, "__dict__"):
                self._named.add(vars(owner).keys())

    def covers(self, code: Any) -> bool:
        """Whether this is the function's own code: reached from it, and not the libraries'."""
        return id(code) in self._functions

    def enter(self, frame: types.FrameType) -> None:
        """Before a frame of the function's own code runs."""
        code, scopes = frame.f_code, self._entered.setdefault(id(frame.f_code), set())
        if id(frame.f_globals) in scopes:
            return
        scopes.add(id(frame.f_globals))
        for function in self._functions[id(code)]:
            self._enter_function(function)
        names = set()
        for step in dis.get_instructions(code):
            if step.opname in _EFFECTS:
                verb = "imports" if step.opname == "IMPORT_NAME" else "assigns to"
                self._refuse(f"{code.co_name} {verb} `{step.argval}`")
            elif step.opname == "MATCH_CLASS":
                self._refuse(f"{code.co_name} matches a class pattern")
            elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                for scope in (frame.f_globals, frame.f_builtins):
                    if self._read_entry(scope, step.argval):
                        break
            elif step.opcode in dis.hasname:
                names.add(step.argval)
        for name in names.intersection(_UNTRACKED):
            self._refuse(f"{code.co_name} reads `{name}`, whose changes cannot be seen")
        names -= self.names
        self.names |= names
        for owner in self._owners:
            self._follow(owner, names)
        self._settle()

    def _refuse(self, reason: str | Refusal) -> None:
        refusal = Refusal(reason, MOVE_IT) if isinstance(reason, str) else reason
        self.refusal = self.refusal or refusal

    def _enter_function(self, function: types.FunctionType) -> None:
        for field in ("__code__", "__defaults__", "__kwdefaults__"):
            self._pending += zip(self._fields.add((function, field)), ["a default"], strict=True)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        self._pending += [(self._cells.add(cell)[0], f"`{name}`") for name, cell in cells]

    def _read_entry(self, table: dict[str, Any], name: str) -> bool:
        self._pending.append((self._entries.add((table, name, _ABSENT))[0], f"`{name}`"))
        return name in table

    def _follow(self, owner: Any, names: set[str]) -> None:
        table = getattr(owner, "__dict__", {})
        if isinstance(owner, type | nn.Layer):  # all their attributes are probed already
            self._pending += [(table[name], f"`{name}`") for name in table.keys() & names]
        elif isinstance(owner, types.ModuleType) and is_library(owner.__name__):
            for name in table.keys() & names:  # most are no more than namesakes of what is read
                (value,) = self._entries.add((table, name, _ABSENT))
                if isinstance(value, types.FunctionType | types.ModuleType):
                    self._pending.append((value, f"`{name}`"))
        else:
            for name in table.keys() & names:
                self._read_entry(table, name)
        for base in () if isinstance(owner, type | Tensor) else type(owner).__mro__:
            for name in vars(base).keys() & names if "__slots__" in vars(base) else ():
                if isinstance(vars(base)[name], types.MemberDescriptorType):
                    self._pending.append((self._fields.add((owner, name, _ABSENT))[0], f"`{name}`"))

    def _settle(self) -> None:
        while self._pending:
            value, where = self._pending.pop()
            if not is_constant(value) and id(value) not in self._reached:
                self._reached[id(value)] = value
                self._pending += zip(self._reach(value, where), repeat(where))

    def _reach(self, value: Any, where: str) -> Iterable[Any]:
        """Probe `value`, and return what code gets from it without naming an attribute."""
        kind = type(value)
        if kind in _PARTS:
            held = getattr(value, "func", None)
            if isinstance(held, types.BuiltinFunctionType) and not is_pure_builtin(held):
                self._refuse(f"the function may call {held.__name__} through {where}")
            return [getattr(value, part) for part in _PARTS[kind]]
        if kind is types.BuiltinFunctionType:  # it is judged if it is called
            return [value.__self__] if isinstance(value.__self__, _CONTAINERS) else []
        if kind is types.CodeType or kind.__name__ in _FIELD_READERS:
            return []
        if kind is types.FunctionType:
            return self._reach_function(value)
        if isinstance(value, type):
            return self._reach_class(value, where)
        if isinstance(value, Tensor):
            return self._reach_tensor(value)
        if isinstance(value, KeyValueCache):
            self._refuse(_OTHER_CACHE)
        elif isinstance(value, types.ModuleType):
            self._own(value)
            return [vars(value).get("__getattr__")]
        elif _is_transparent(kind) and not kind.__module__.startswith("paddle.jit"):
            return self._reach_instance(value)
        else:
            name = f"{kind.__module__}.{kind.__name__}".removeprefix("builtins.")
            self._refuse(
                f"the function reads {where}, of type {name}, whose changes cannot be seen"
            )
        return []

    def _own(self, owner: Any) -> None:
        self._owners.append(owner)
        self._follow(owner, self.names)

    def _reach_function(self, function: types.FunctionType) -> list[Any]:
        if is_library(function.__globals__.get("__name__")):
            return [getattr(function, "__wrapped__", None)]  # it may decorate the user's
        self._own(function)
        self._functions.setdefault(id(function.__code__), []).append(function)
        if id(function.__code__) in self._entered:
            self._enter_function(function)
        else:
            self._fields.add((function, "__code__"))
        codes = [function.__code__]
        for code in codes:  # with its lambdas and comprehensions
            self._functions.setdefault(id(code), [])
            codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
        return []

    def _reach_class(self, kind: type, where: str) -> list[Any]:
        if _is_native(kind):
            # No call of a class that is written in C is seen, nor one that `map` makes.
            is_plain = kind.__module__ in ("builtins", "collections", "itertools", "types")
            if kind in (map, filter) or not (is_plain or is_library(kind.__module__)):
                self._refuse(f"the function uses {kind.__name__}, whose calls cannot be seen")
            return []
        self._own(kind)
        self._lengths.add(table := vars(kind))
        self._classes.add(table)
        hooks = [member for name, member in table.items() if name.startswith("__")]
        hooks = [x for x in hooks if type(x) is types.FunctionType or type(x) in _PARTS]
        return [*(base for base in (type(kind), *kind.__bases__) if not _is_native(base)), *hooks]

    def _reach_tensor(self, x: Tensor) -> list[Any]:
        if not (x.is_dense() and (has_value(x) or 0 in x.shape)):
            self._refuse(NO_VALUES)
        if self._filled.add(x) == [True] and x.is_dense():
            self._places.add(x)
            self._layouts.add(x)
        self._own(x)
        return []

    def _reach_instance(self, value: Any) -> list[Any]:
        found: list[Any] = [type(value)]
        if isinstance(value, _CONTAINERS):
            self._lengths.add(value)
            found += self._members.add(value)
            found += self._values.add(value) if isinstance(value, dict) else []
            found += [value.default_factory] if isinstance(value, defaultdict) else []
        if type(value) in _PLAIN:
            return [*found, vars(value)] if type(value) is types.SimpleNamespace else found
        self._types.add(value)
        if hasattr(value, "__dict__"):
            self._tables.add(value)
        if isinstance(value, nn.Layer):  # the libraries read attributes whose names are not known
            self._keys.add(vars(value))
            self._values.add(vars(value))
            if is_library(getattr(type(value).forward, "__module__", None)):
                found += [held for name, held in vars(value).items() if not name.startswith("_")]
        self._own(value)
        return found
