"""One attribute of one object, and the rules that keep a class's members what they are."""

from __future__ import annotations

import functools
import inspect
from dataclasses import dataclass
from typing import Any

from vendor_layers.patching.lookup import ABSENT, is_module, namespace


@dataclass(frozen=True, eq=False)
class Cell:
    """An attribute as its owner stores it: not inherited, not bound, not computed."""

    owner: Any
    name: str

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Cell) and other.owner is self.owner and other.name == self.name

    def __hash__(self) -> int:
        return hash((id(self.owner), self.name))

    def read(self) -> Any:
        if is_module(self.owner):
            return namespace(self.owner).get(self.name, ABSENT)
        if not isinstance(self.owner, type) and inspect.isdatadescriptor(
            inspect.getattr_static(type(self.owner), self.name, None)
        ):  # a slot or a property, which is set back rather than deleted
            return getattr(self.owner, self.name, ABSENT)
        return getattr(self.owner, "__dict__", {}).get(self.name, ABSENT)

    def write(self, value: object) -> None:
        if is_module(self.owner):
            if value is ABSENT:
                namespace(self.owner).pop(self.name, None)
            else:
                namespace(self.owner)[self.name] = value
        elif value is not ABSENT:
            setattr(self.owner, self.name, value)
        elif self.read() is not ABSENT:
            delattr(self.owner, self.name)


def function_of(member: Any) -> Any:
    """The function inside a class's member, which is what a wrapper receives."""
    if isinstance(member, staticmethod | classmethod):
        return member.__func__
    if isinstance(member, property):
        return member.fget
    if isinstance(member, functools.cached_property):
        return member.func
    return member


def member_like(original: Any, value: Any, cell: Cell) -> Any:
    """`value` as the same kind of class member as `original`."""
    if isinstance(original, classmethod) and isinstance(getattr(value, "__self__", None), type):
        value = getattr(value, "__func__", value)  # another class's, which must get this class
    if isinstance(original, staticmethod | classmethod):
        return type(original)(function_of(value))
    if isinstance(original, functools.cached_property) and callable(value):
        value = functools.cached_property(value)
        value.__set_name__(cell.owner, cell.name)
        return value
    if not callable(value):
        return value
    if isinstance(original, property):
        return original.getter(function_of(value))
    if isinstance(value, type) or not callable(original) or isinstance(original, type):
        return value
    # Functions receive self; builtins, partials and other callable objects do not.
    binds, should_bind = hasattr(type(value), "__get__"), hasattr(type(original), "__get__")
    if binds == should_bind:
        return value
    return functools.partialmethod(value) if should_bind else staticmethod(value)
