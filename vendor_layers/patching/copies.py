"""Finds the copies that `from x import y` leaves in other modules."""

from __future__ import annotations

import ast
import enum
import importlib.util
import linecache
import numbers
import sys
import warnings
from collections.abc import Iterable

from vendor_layers.patching.cells import Cell
from vendor_layers.patching.lookup import ABSENT, is_module, namespace

# Unrelated code holds these very objects, so identity says nothing about where one came from.
_SHARED = (type(None), numbers.Number, str, bytes, tuple, frozenset, enum.Enum, type(...))


def traceable(value: object) -> bool:
    """Whether another name for the same object can be taken for a copy."""
    return not (value is ABSENT or is_module(value) or issubclass(type(value), _SHARED))


def module_name(cell: Cell) -> str:
    return str(namespace(cell.owner).get("__name__"))


def holders(values: Iterable[object]) -> dict[Cell, object]:
    """Every module-level name for one of `values`, in one pass over the loaded modules."""
    wanted = {id(value) for value in values if traceable(value)}
    found = {}
    for module in list(sys.modules.values()) if wanted else ():
        if is_module(module) and not wanted.isdisjoint(map(id, list(namespace(module).values()))):
            for name, value in list(namespace(module).items()):
                if id(value) in wanted:
                    found[Cell(module, name)] = value
    return found


def imported_from(cell: Cell) -> Cell | None:
    """Where the module's source says that it imported this name from, if it says so.

    Once a replacement is in place, `from library import f` and `from vendor import f` give the
    same object, and only the first is to be undone.
    """
    names = namespace(cell.owner)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the import has already reported them
            tree = ast.parse("".join(linecache.getlines(names.get("__file__") or "", names)))
    except (SyntaxError, ValueError):  # an extension module, or a file edited since
        return None
    for node in ast.walk(tree):
        if not isinstance(node, ast.ImportFrom) or (node.level and not names.get("__package__")):
            continue
        for alias in node.names:
            if (alias.asname or alias.name) in (cell.name, "*"):
                relative = "." * node.level + (node.module or "")
                module = sys.modules.get(
                    importlib.util.resolve_name(relative, names.get("__package__"))
                )
                source = Cell(module, cell.name if alias.name == "*" else alias.name)
                if is_module(module) and source.read() is cell.read():
                    return source
    return None
