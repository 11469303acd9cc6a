"""The calls that a replayed function may make: those with no effect and no hidden input."""

from __future__ import annotations

import functools
import inspect
from types import FrameType, ModuleType
from typing import Any

import paddle
from paddle import Tensor, nn

from vendor_layers.ops.cache import KeyValueCache

_LIBRARIES = ("paddle", "vendor_layers")
_BUILTINS = {"abs", "all", "any", "callable", "divmod", "isinstance", "issubclass", "iter", "len"}
_BUILTINS |= {"max", "min", "next", "pow", "round", "sorted", "sum"}
_MODULES = ("math", "_abc")
_TENSOR_METHODS = ("contiguous", "detach", "element_size", "is_contiguous")
# A change that one of their methods makes is found by the snapshot.
_VALUES = (dict, float, frozenset, int, list, range, set, slice, str, tuple)
_VIEWS = (
    *("chunk", "expand", "flatten", "moveaxis", "narrow", "permute", "reshape", "slice"),
    *("split", "squeeze", "swapaxes", "t", "transpose", "unbind", "unsqueeze", "view"),
)
_QUERIES = ("T", "__getitem__", "__len__", "astype", "dim", "ndim", "size")
_CONTAINER_METHODS = ("__contains__", "__getitem__", "__iter__", "__len__", "items", "values")
_OUR_MODULES = ("vendor_layers.ops.", "vendor_layers.parallel.tensor.")
_MESH_QUERIES = ("_group", "_rank", "_world_size")


def is_library(module: Any) -> bool:
    """Whether a module of this name is Paddle's or ours. Our models are watched as a user's are."""
    if not isinstance(module, str) or module.startswith("vendor_layers.models."):
        return False
    return module.partition(".")[0] in _LIBRARIES


def is_pure_builtin(function: Any) -> bool:
    """Of a function or method that is written in C."""
    owner, name = getattr(function, "__self__", None), function.__name__
    if isinstance(owner, Tensor):
        return name in _TENSOR_METHODS
    if isinstance(owner, ModuleType):
        return owner.__name__ in _MODULES or (owner.__name__ == "builtins" and name in _BUILTINS)
    return isinstance(owner, _VALUES) or owner is tuple or owner is dict


def code_of(function: Any) -> Any:
    """What runs under a function's decorators."""
    function = inspect.unwrap(getattr(function, "fget", function))
    return getattr(function, "__code__", function)


def _decorated(frame: FrameType) -> list[Any]:
    held = map(frame.f_locals.get, frame.f_code.co_freevars)
    return [x for x in held if inspect.isfunction(x) or inspect.ismethoddescriptor(x)]


def callees(frame: FrameType) -> list[tuple[Any, str]]:
    """The code and module of a frame, and those of the function that it may be a decorator of."""
    inner = [inspect.unwrap(function) for function in _decorated(frame)]
    own = frame.f_code, frame.f_globals.get("__name__", "")
    return [own, *((code_of(x), getattr(x, "__module__", None) or "") for x in inner)]


def public_name(frame: FrameType) -> str:
    """What the user would call the function, for a message."""
    name = frame.f_code.co_name
    if not name.endswith("__") and (inner := _decorated(frame)):
        closure = [cell.cell_contents for cell in getattr(inner[0], "__closure__", None) or ()]
        name = next(filter(inspect.isfunction, closure), inner[0]).__name__
    return name if name.endswith("__") else name.lstrip("_")


def _codes(owners: tuple[Any, ...], names: tuple[str, ...]) -> frozenset[Any]:
    return frozenset(code_of(getattr(o, n)) for o in owners for n in names if hasattr(o, n))


@functools.cache
def views() -> frozenset[Any]:
    """Paddle's functions that give a view or a size. A copy that one makes is refused later."""
    return _codes((paddle, Tensor), _VIEWS) | _codes((Tensor,), _QUERIES)


@functools.cache
def plain_layers() -> frozenset[Any]:
    """The `forward`s of Paddle's that may compute nothing of their own."""
    return _codes((nn.Sequential, nn.Identity, nn.Dropout), ("forward",))


@functools.cache
def _others() -> frozenset[Any]:
    return (
        _codes((nn.Layer,), ("__call__", "__getattr__"))
        | _codes((nn.LayerList, nn.LayerDict, nn.ParameterList, nn.Sequential), _CONTAINER_METHODS)
        | _codes((paddle.no_grad,), ("__init__", "__enter__", "__exit__"))
        | _codes((Tensor,), ("__add__",))
        | _codes((KeyValueCache,), ("append",))
        | plain_layers()
    )


def is_allowed(code: Any, module: str) -> bool:
    """Of a Python function of Paddle's or ours, other than a view."""
    name = getattr(code, "co_name", "")
    if code in _others():
        return True
    if module == "vendor_layers.mpu.groups":
        return name.startswith("get_") and name.endswith(_MESH_QUERIES) and "virtual" not in name
    if module == "vendor_layers.decoding.step":
        return name == "__call__"
    is_operation = module.startswith(_OUR_MODULES) and module != KeyValueCache.__module__
    return is_operation or (name == "forward" and module.startswith("vendor_layers.layers."))
