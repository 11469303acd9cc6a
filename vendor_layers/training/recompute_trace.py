"""What a checkpointed function did, so that backward can tell if it does something else."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextvars import ContextVar

import numpy as np
import paddle
from paddle import Tensor

from vendor_layers.errors import UsageError
from vendor_layers.paddle_internals.amp import without_autocast
from vendor_layers.paddle_internals.autograd import LEAF, graph_behind, node_of, parameter_nodes
from vendor_layers.paddle_internals.operators import sent_to_device
from vendor_layers.tensors.deferred import pending_checks
from vendor_layers.tensors.dtypes import widened
from vendor_layers.tensors.views import as_matrix

_ROUNDINGS = 16  # some kernels sum in an order that varies
_MASKED = 9e3  # entries from here on, such as masked logits, would drown the others
# The paths of checkpointed calls inside the one that is running. Its graph does not show them.
inner_traces: ContextVar[list[RecomputeTrace] | None] = ContextVar("inner_paths", default=None)


def _projection(x: Tensor) -> Tensor:
    """One number for each row, which a change anywhere in it would change."""
    x = x.detach()
    if 0 in x.shape or x.is_dist():
        return paddle.zeros([1])
    rows = widened(as_matrix(x) if x.ndim else x.reshape([1, 1]))
    rows = rows.real() + rows.imag() if rows.is_complex() else rows
    rows = paddle.where(rows.abs() < _MASKED, rows, paddle.zeros_like(rows))
    weights = sent_to_device(np.sin(np.arange(1, rows.shape[1] + 1)), rows.dtype, rows.place)
    with without_autocast():
        return paddle.matmul(rows, weights)


class RecomputeTrace:
    """The steps of the graph, the parameters that they use, and a trace of the outputs' values."""

    def __init__(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], inner: Sequence[RecomputeTrace]
    ) -> None:
        graph = graph_behind(outputs)
        steps = [node.name for node in graph.values() if node.name != LEAF]
        leaves = [address for address, node in graph.items() if node.name == LEAF]
        self.steps: Counter[str] = sum((trace.steps for trace in inner), Counter(steps))
        own = {node_of(x) for x in inputs}
        self.leaves = [leaf for leaf in leaves if leaf not in own]
        self.leaves += [leaf for trace in inner for leaf in trace.leaves]
        self._kinds = [(x.shape, x.dtype) for x in outputs]
        self._projections = list(map(_projection, outputs))

    def require_same(self, again: RecomputeTrace, epsilon: float) -> None:
        """`epsilon` is that of the arithmetic, if it is coarser than the outputs' dtype."""
        if again._kinds != self._kinds or again.steps != self.steps:
            difference = "ran other operations"
        elif again.leaves != self.leaves and self._parameters_differ(again):
            difference = "used other parameters"
        else:
            return self._require_same_values(again, epsilon)
        raise _another_run(difference)

    def _parameters_differ(self, again: RecomputeTrace) -> bool:
        """Other leaves are the function's own temporaries, which are new each time."""
        known = parameter_nodes()
        return [n for n in self.leaves if n in known] != [n for n in again.leaves if n in known]

    def _require_same_values(self, again: RecomputeTrace, epsilon: float) -> None:
        for (_, dtype), then, now in zip(
            self._kinds, self._projections, again._projections, strict=True
        ):
            stored = paddle.finfo(then.dtype if "complex" in str(dtype) else dtype).eps
            # The CPU computes in the projection's dtype, and rounds a 16-bit result once.
            computed = paddle.finfo(then.dtype).eps if then.place.is_cpu_place() else stored
            tolerance = _ROUNDINGS * max(epsilon, computed) + stored
            differs = (then - now).abs().max() > tolerance * then.abs().max()
            if pending_checks.may_defer(then):
                pending_checks.add(
                    "recompute", differs, lambda _: _another_run("gave other values")
                )
            elif differs:
                raise _another_run("gave other values")


def _another_run(difference: str) -> UsageError:
    return UsageError(
        f"In backward, the function of mpu.checkpoint {difference} than it did in forward, so "
        "its gradients would be wrong. Something that it reads has changed since, such as a "
        "switch, train() or eval(), a weight, or a random generator of its own. Pass that as "
        "an argument, or call backward before changing it."
    )
