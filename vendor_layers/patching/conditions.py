"""The condition language: a small subset of Python's expressions, interpreted, never executed."""

from __future__ import annotations

import ast
import enum
import operator
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from vendor_layers.errors import PatchError

MAX_LENGTH = 2000
MAX_DEPTH = 32
FACTS = ("device", "backend")

_COMPARISONS: dict[type[ast.cmpop], Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}


class Marker(enum.Enum):
    UNSET = "an option that args does not have"
    UNKNOWN = "a value that needs a call, the device or the backend"


@dataclass(frozen=True)
class Scope:
    """What names mean. `fact` and `call` return Marker.UNKNOWN where they may not find out."""

    args: object
    fact: Callable[[str], object]
    call: Callable[[str, list[object], dict[str, object]], object]


@dataclass(frozen=True)
class Condition:
    """A checked expression, with the options, facts and functions that it names."""

    text: str
    tree: ast.expr = field(compare=False, repr=False)
    options: frozenset[str]
    needs: frozenset[str]

    def holds(self, scope: Scope) -> bool | None:
        """None means that the answer depends on something unknown."""
        return _truth(self.tree, scope)


def parse(text: str, functions: Collection[str]) -> Condition:
    """Checks a condition that may call `functions`."""
    text = text.strip()
    if len(text) > MAX_LENGTH:
        raise PatchError(
            f"a condition is longer than the limit of {MAX_LENGTH} characters. "
            "Split it into a list of conditions."
        )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # a doubtful escape is an error on every Python
            tree = ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError) as error:
        reason = error.msg if isinstance(error, SyntaxError) else str(error)
        raise PatchError(
            f"the condition {text!r} is not an expression ({reason}). "
            "Write one such as \"args.mode == 'fast'\"."
        ) from error
    except (RecursionError, MemoryError) as error:  # how Python's parser reports deep nesting
        raise _too_deep() from error
    checker = _Checker(text, functions)
    checker.check(tree, 1)
    return Condition(text, tree, frozenset(checker.options), frozenset(checker.needs))


def option(args: object, name: str) -> object:
    """The value of a dotted option, or Marker.UNSET."""
    if isinstance(args, Mapping) and name in args:
        return args[name]
    for part in name.split("."):
        if isinstance(args, Mapping):
            args = args.get(part, Marker.UNSET)
        else:
            args = getattr(args, part, Marker.UNSET)
        if args is Marker.UNSET:
            break
    return args


def _too_deep() -> PatchError:
    return PatchError(
        f"a condition's nesting is deeper than the limit of {MAX_DEPTH}. "
        "Split it into a list of conditions."
    )


def _option_name(node: ast.expr) -> str | None:
    """'a.b' for `args.a.b`; None for anything else, private attributes included."""
    parts = []
    while isinstance(node, ast.Attribute) and not node.attr.startswith("_"):
        parts.append(node.attr)
        node = node.value
    if parts and isinstance(node, ast.Name) and node.id == "args":
        return ".".join(reversed(parts))
    return None


class _Checker:
    def __init__(self, text: str, functions: Collection[str]) -> None:
        self.text = text
        self.functions = functions
        self.options: set[str] = set()
        self.needs: set[str] = set()

    def check(self, node: ast.expr, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise _too_deep()
        for child in self._children(node):
            self.check(child, depth + 1)

    def _children(self, node: ast.expr) -> list[ast.expr]:
        match node:
            case ast.Constant(value=None | int() | float() | str()):
                return []
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float())):
                return []
            case ast.UnaryOp(op=ast.Not()):
                return [node.operand]
            case ast.BoolOp():
                return node.values
            case ast.Compare():
                for op, right in zip(node.ops, node.comparators, strict=True):
                    literal = right.value if isinstance(right, ast.Constant) else None
                    if isinstance(op, ast.Is | ast.IsNot) and type(literal) in (str, int, float):
                        raise PatchError(
                            f"the condition {self.text!r} tests {literal!r} with `is`. Use ==."
                        )
                return [node.left, *node.comparators]
            case ast.List() | ast.Tuple() | ast.Set():
                return node.elts
            case ast.Name() if node.id in FACTS:
                self.needs.add(node.id)
                return []
            case ast.Attribute() if name := _option_name(node):
                self.options.add(name)
                return []
            case ast.Call(func=ast.Name(id=name)) if all(word.arg for word in node.keywords):
                if name not in self.functions:
                    raise PatchError(
                        f"the condition {self.text!r} calls {name}, which is not declared. "
                        "Add its dotted name to condition_import."
                    )
                self.needs.add(f"a call to {name}")
                values = [*node.args, *(word.value for word in node.keywords)]
                return [v for v in values if not (isinstance(v, ast.Name) and v.id == "args")]
        raise PatchError(
            f"the condition {self.text!r} may not use {ast.get_source_segment(self.text, node)!r}. "
            "Use args.<option>, device, backend, literals, comparisons, not, and, or, and calls "
            "to condition_import functions."
        )


def _truth(node: ast.expr, scope: Scope) -> bool | None:
    """Three-valued logic, so that `f(args) and False` is decided without the call."""
    match node:
        case ast.UnaryOp(op=ast.Not()):
            inner = _truth(node.operand, scope)
            return None if inner is None else not inner
        case ast.BoolOp():
            decisive = isinstance(node.op, ast.Or)
            result: bool | None = not decisive
            for operand in node.values:
                truth = _truth(operand, scope)
                if truth is decisive:
                    return decisive
                if truth is None:
                    result = None
            return result
    value = _value(node, scope)
    return None if value is Marker.UNKNOWN else bool(_plain(value))


def _plain(value: object) -> object:
    return False if value is Marker.UNSET else value


def _value(node: ast.expr, scope: Scope) -> object:
    match node:
        case ast.Name():
            return scope.args if node.id == "args" else scope.fact(node.id)
        case ast.Attribute() if name := _option_name(node):
            return option(scope.args, name)
        case ast.UnaryOp(op=ast.Not()):
            truth = _truth(node, scope)
            return Marker.UNKNOWN if truth is None else truth
        case ast.BoolOp():
            for operand in node.values:
                value = _value(operand, scope)
                if value is Marker.UNKNOWN or bool(_plain(value)) is isinstance(node.op, ast.Or):
                    break
            return value
        case ast.Compare():
            return _chain(node, scope)
        case ast.List() | ast.Tuple() | ast.Set():
            items = _values(node.elts, scope)
            if items is None:
                return Marker.UNKNOWN
            return {ast.List: list, ast.Tuple: tuple, ast.Set: set}[type(node)](items)
        case ast.Call(func=ast.Name(id=name)):
            items = _values([*node.args, *(word.value for word in node.keywords)], scope)
            if items is None:
                return Marker.UNKNOWN
            count = len(node.args)
            names = [str(word.arg) for word in node.keywords]
            return scope.call(name, items[:count], dict(zip(names, items[count:], strict=True)))
    return ast.literal_eval(node)


def _values(nodes: list[ast.expr], scope: Scope) -> list[object] | None:
    values = [_plain(_value(node, scope)) for node in nodes]
    return None if any(value is Marker.UNKNOWN for value in values) else values


def _chain(node: ast.Compare, scope: Scope) -> object:
    left = _value(node.left, scope)
    for op, operand in zip(node.ops, node.comparators, strict=True):
        right = _value(operand, scope)
        if left is Marker.UNKNOWN or right is Marker.UNKNOWN:
            return Marker.UNKNOWN
        if not _compare(op, left, right):
            return False
        left = right
    return True


def _compare(op: ast.cmpop, left: object, right: object) -> bool:
    compare = _COMPARISONS[type(op)]
    if left is not Marker.UNSET and right is not Marker.UNSET:
        return bool(compare(left, right))
    # An unset option is False, and also answers to `is None`, as an argparse default would.
    unset = None if left is None or right is None else False
    try:
        return bool(compare(*(unset if side is Marker.UNSET else side for side in (left, right))))
    except TypeError:  # it holds nothing, and has no order against a string
        return isinstance(op, ast.NotIn)
