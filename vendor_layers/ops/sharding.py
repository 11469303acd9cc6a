"""Runs an operation on distributed tensors, by a rule that lists its legal placements."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import paddle
from paddle import Tensor
from paddle.distributed import Partial, ProcessMesh, Replicate

from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.ops.placements import (
    MeshAxis,
    Placements,
    gradient_placement,
    mesh_of,
    move,
    move_cost,
    placements_of,
    same,
    shard_sizes,
)
from vendor_layers.paddle_internals.storage import local_piece
from vendor_layers.paddle_internals.tracing import untraced
from vendor_layers.tensors.dtypes import require_local
from vendor_layers.tensors.function import Function, Saved
from vendor_layers.tensors.views import view

_Operation = TypeVar("_Operation", bound=Callable[..., Any])
_HAS_HOOK = "vendor_accumulates_alike"
_INDICES = (paddle.int32, paddle.int64)


@dataclass(frozen=True)
class Strategy:
    """One legal way to spread an operation along one axis of a mesh.

    Attributes:
        inputs: A placement for each tensor argument, in the order of the signature.
        outputs: A placement for each output.
        gradients: The placement of each input's gradient, as the local operation leaves it. By
            default a shard's is a shard and a partial input's is replicated. A replicated
            input's is partial, unless all the outputs are replicated too.
    """

    inputs: Placements
    outputs: Placements
    gradients: Placements | None = None

    def gradient(self, index: int) -> Any:
        """The placement of the gradient of input `index`."""
        if self.gradients is not None:
            return self.gradients[index]
        spread = not all(output.is_replicated() for output in self.outputs)
        placement = self.inputs[index]
        return Partial() if spread and placement.is_replicated() else gradient_placement(placement)


def register_sharding(
    rule: Callable[..., Sequence[Strategy]],
) -> Callable[[_Operation], _Operation]:
    """Decorate an operation on local tensors so that it takes distributed ones too.

    `rule(ranks, **arguments)` gets the size of one mesh axis and the call's arguments by name,
    with their whole shapes. It returns the legal strategies; replicating everything is always
    one. Inputs that fit a strategy are used as they are, and others are moved to the cheapest.
    A plain tensor among distributed ones counts as replicated.
    """

    def decorate(operation: _Operation) -> _Operation:
        signature = inspect.signature(operation)

        @functools.wraps(operation)
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            for value in (*args, *kwargs.values()):
                if isinstance(value, Tensor) and not value.is_dense():
                    others = (*args, *kwargs.values())
                    local = [x for x in others if isinstance(x, Tensor) and not x.is_dist()]
                    require_local(operation.__name__, *local)
                    return _run_distributed(operation, rule, signature.bind(*args, **kwargs))
            return operation(*args, **kwargs)

        return cast(_Operation, untraced(dispatch))

    return decorate


def _distributed(local: Tensor, shape: Sequence[int], mesh: ProcessMesh, at: Placements) -> Tensor:
    return Tensor(
        local.detach(), dims=list(shape), process_mesh=mesh, placements=list(at), place=local.place
    )


def _placements(x: Tensor, mesh: ProcessMesh) -> Placements:
    if not x.is_dist():
        return [Replicate()] * mesh.ndim
    if x.process_mesh != mesh:
        raise UsageError(f"The tensors are on different meshes: {mesh} and {x.process_mesh}.")
    if not _splits_each_axis_once(x.placements):
        raise UnsupportedError(f"{x.placements} splits one axis twice. Reshard one of the two.")
    if any(at.is_shard() and at.get_split_factor() > 1 for at in x.placements):
        raise UnsupportedError(f"{x.placements} has a split_factor. Use a plain Shard.")
    return placements_of(x)


def _splits_each_axis_once(placements: Placements) -> bool:
    dims = [placement.get_dim() for placement in placements if placement.is_shard()]
    return len(dims) == len(set(dims))


def _local(x: Tensor) -> Tensor:
    return local_piece(x) if x.is_dist() else x


def _accumulate_alike(leaf: Tensor, mesh: ProcessMesh, axes: Sequence[MeshAxis]) -> None:
    """Paddle adds to a leaf's gradient rank by rank, whatever the placements of the two."""
    if getattr(leaf, _HAS_HOOK, False):
        return
    setattr(leaf, _HAS_HOOK, True)
    owner = weakref.ref(leaf)

    def as_the_gradient_so_far(grad: Tensor) -> Tensor | None:
        total = getattr(owner(), "grad", None)
        if total is None or not total.is_dist():
            return None
        source, target = _placements(grad, mesh), _placements(total, mesh)
        if all(map(same, source, target)):
            return None
        moved = move(_local(grad), grad.shape, axes, source, target)
        return _distributed(moved, grad.shape, mesh, target)

    leaf.register_hook(as_the_gradient_so_far)


class _Redistribution(Function):
    label = "An operation on distributed tensors"
    remedy = "Call it on local tensors to use create_graph=True."

    def __init__(self, mesh: ProcessMesh, axes: Sequence[MeshAxis], at: Placements) -> None:
        self.mesh, self.axes, self.at = mesh, axes, at


class _ToLocal(_Redistribution):
    """This rank's piece under `at`. Its gradient arrives under `gradient_at`."""

    gradient_at: Placements

    def forward(self, *inputs: Any) -> tuple[Tensor, Saved]:
        x = inputs[0]
        self.shape, self.was_at, self.was_dist = x.shape, _placements(x, self.mesh), x.is_dist()
        if self.was_dist and x.is_leaf and self.needs[0]:
            _accumulate_alike(x, self.mesh, self.axes)
        return view(move(_local(x), x.shape, self.axes, self.was_at, self.at)), ()

    def backward(self, saved: Any, *grads: Tensor) -> Sequence[Tensor]:
        target = [
            gradient if self.was_dist and same(was, now) else gradient_placement(was)
            for was, now, gradient in zip(self.was_at, self.at, self.gradient_at, strict=True)
        ]
        grad = move(grads[0], self.shape, self.axes, self.gradient_at, target)
        return (_distributed(grad, self.shape, self.mesh, target) if self.was_dist else grad,)


class _FromLocal(_Redistribution):
    shape: Sequence[int]

    def forward(self, *inputs: Any) -> tuple[Tensor, Saved]:
        return _distributed(inputs[0], self.shape, self.mesh, self.at), ()

    def backward(self, saved: Any, *grads: Tensor) -> Sequence[Tensor]:
        source, target = _placements(grads[0], self.mesh), list(map(gradient_placement, self.at))
        return (move(_local(grads[0]), self.shape, self.axes, source, target),)


class _OneNode(Function):
    """The local operation as a single step of backward.

    Its graph can differ between ranks, as where a shard is empty. Paddle orders backward by depth,
    so the ranks would reach the collectives around it in different orders.
    """

    label, remedy = _Redistribution.label, _Redistribution.remedy

    def __init__(self, operation: Callable[..., list[Tensor]]) -> None:
        self._operation = operation

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        if not paddle.is_grad_enabled() or all(x.stop_gradient for x in inputs):
            return self._operation(inputs)
        pairs = zip(self(*inputs), self._outputs, strict=True)
        return [inner if inner.stop_gradient else outer for outer, inner in pairs]

    def forward(self, *inputs: Any) -> tuple[tuple[Tensor, ...], Saved]:
        self._leaves = [x.detach() for x in inputs]
        for leaf, need in zip(self._leaves, self.needs, strict=True):
            leaf.stop_gradient = not need
        with paddle.enable_grad():  # views, since the operation may return or change an input
            self._outputs = self._operation([view(leaf) for leaf in self._leaves])
        del self._operation  # it holds the call's tensors
        return tuple(y.detach() for y in self._outputs), ()

    def backward(self, saved: Any, *grads: Tensor) -> Sequence[Tensor]:
        leaves, outputs, self._leaves, self._outputs = self._leaves, self._outputs, [], []
        used = [i for i, y in enumerate(outputs) if not y.stop_gradient]
        paddle.autograd.backward([outputs[i] for i in used], [grads[i] for i in used])
        return [paddle.zeros_like(x) if x.grad is None else x.grad for x in leaves]


def _cheapest(
    options: Sequence[Sequence[Strategy]], tensors: Sequence[Tensor], mesh: ProcessMesh
) -> Sequence[Strategy]:
    """One strategy for each mesh axis: the fewest bytes received, and then the fewest changes."""
    sources = [_placements(tensor, mesh) for tensor in tensors]

    def is_possible(choice: Sequence[Strategy]) -> bool:
        columns = itertools.chain(
            zip(*(strategy.inputs for strategy in choice), strict=True),
            zip(*(strategy.outputs for strategy in choice if strategy.outputs), strict=True),
        )
        return all(map(_splits_each_axis_once, columns))

    def cost(choice: Sequence[Strategy]) -> tuple[float, int]:
        received, changes = 0.0, 0
        for axis, strategy in enumerate(choice):
            for tensor, source, target in zip(tensors, sources, strategy.inputs, strict=True):
                size = math.prod(tensor.shape) * tensor.element_size()
                received += size * move_cost(source[axis], target, mesh.shape[axis])
                changes += not same(source[axis], target)
        return received, changes

    return min(filter(is_possible, itertools.product(*options)), key=cost)


def _whole_length(local: int, axis: MeshAxis, inputs: Sequence[tuple[Tensor, Any]]) -> int:
    """An output's length along a sharded axis: that of the inputs' if it is split as they are."""
    for tensor, placement in inputs:
        if placement.is_shard():
            length = tensor.shape[placement.get_dim()]
            share = shard_sizes(length, axis.size)[axis.position]
            if length % axis.size == 0:
                return local * axis.size
            if share == local:
                return length
            raise UnsupportedError(
                f"An uneven share of {share} gave an output share of {local}, so the whole "
                f"output's length is unknown. Make {axis.size} ranks divide the length {length}."
            )
    return local * axis.size


def _run_distributed(
    operation: Callable[..., Any],
    rule: Callable[..., Sequence[Strategy]],
    call: inspect.BoundArguments,
) -> Any:
    names = [name for name, value in call.arguments.items() if isinstance(value, Tensor)]
    tensors = [call.arguments[name] for name in names]
    mesh = mesh_of(next(tensor for tensor in tensors if tensor.is_dist()))
    axes = [MeshAxis(mesh, axis) for axis in range(mesh.ndim)]
    options = [list(rule(axis.size, **call.arguments)) for axis in axes]
    for strategy in itertools.chain(*options):
        if len(strategy.inputs) != len(tensors):
            raise UsageError(
                f"The sharding rule of {operation.__name__} lists {len(strategy.inputs)} input "
                f"placement(s), but the call has the tensors {names}."
            )
    replicated = Strategy([Replicate()] * len(tensors), [])
    choice = _cheapest([[replicated, *strategies] for strategies in options], tensors, mesh)
    pieces = []
    for index, tensor in enumerate(tensors):
        to_local = _ToLocal(mesh, axes, [strategy.inputs[index] for strategy in choice])
        to_local.gradient_at = [strategy.gradient(index) for strategy in choice]
        # Integers, such as the ids of `paddle.topk`, can ask for a gradient too.
        pieces.append(to_local(tensor if tensor.dtype not in _INDICES else tensor.detach()))
    is_single = False

    def on_pieces(inputs: Sequence[Tensor]) -> list[Tensor]:
        nonlocal is_single
        call.arguments.update(zip(names, inputs, strict=True))
        result = operation(*call.args, **call.kwargs)
        is_single = isinstance(result, Tensor)
        return [result] if is_single else list(result)

    outputs = _OneNode(on_pieces).run(pieces)
    if any(strategy.outputs and len(strategy.outputs) != len(outputs) for strategy in choice):
        raise UsageError(f"The sharding rule of {operation.__name__} needs {len(outputs)} outputs.")
    for index, local in enumerate(outputs):
        at = [strategy.outputs[index] if strategy.outputs else Replicate() for strategy in choice]
        from_local = _FromLocal(mesh, axes, at)
        from_local.shape = shape = list(local.shape)
        for placement, axis, strategy in zip(at, axes, choice, strict=True):
            if placement.is_shard():
                inputs = list(zip(tensors, strategy.inputs, strict=True))
                shape[placement.get_dim()] = _whole_length(shape[placement.get_dim()], axis, inputs)
        outputs[index] = from_local(local)
    return outputs[0] if is_single else tuple(outputs)
