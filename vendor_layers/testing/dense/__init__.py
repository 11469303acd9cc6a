"""Compares a user's tensor-parallel model with the same model at degree 1."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np
import paddle
from paddle import Tensor, nn

from vendor_layers.errors import UsageError
from vendor_layers.mesh.axes import BATCH_AXES, CONTEXT, at_degree_one
from vendor_layers.mesh.random import RandomState
from vendor_layers.mesh.records import has_partial_gradient, record_of, shard_of
from vendor_layers.mesh.team import Team
from vendor_layers.testing.dense import diagnosis
from vendor_layers.testing.dense.diagnosis import Comparison
from vendor_layers.testing.dense.trace import Point, Trace, floating, to_array
from vendor_layers.training.completion import Completion
from vendor_layers.training.gradients import gradient_or_zeros
from vendor_layers.training.reducer import GradientReducer
from vendor_layers.training.watch import listener_of

_TOLERANCES = {8: 1e-9, 4: 1e-4, 2: 5e-2}  # by the bytes of the narrowest parameter
# A gradient that is zero in exact arithmetic, such as a key bias's, is rounding noise.
_NEGLIGIBLE_GRADIENT = 1e-2
_DROPOUTS = (nn.Dropout, nn.Dropout2D, nn.Dropout3D, nn.AlphaDropout)
Run = Callable[[nn.Layer, Any], Any]


def assert_matches_dense(
    build_model: Callable[[], nn.Layer],
    batch: Any,
    *,
    run: Run | None = None,
    reducer: bool = True,
    tolerance: float | None = None,
) -> None:
    """Run one forward and backward in parallel and at degree 1, and compare them.

    Call it on every rank, after `mpu.initialize_model_parallel`. It builds the model twice and
    gives both the same weights. Constant ones get some noise, since a zero bias hides faults, and
    dropout layers are turned off.

    Args:
        batch: Whole, and alike across the tensor group: a tensor, a tuple of arguments or a dict
            of keywords.
        run: `run(model, batch)` returns the loss or outputs, in place of calling the model.
        reducer: Complete the gradients with a `GradientReducer`, if `build_model` makes none.
            Pass False if your training loop has none.
        tolerance: The largest error, as a fraction of a tensor's largest value. By default 1e-4
            for float32, 1e-9 for float64 and 5e-2 for 16 bits.

    Raises:
        AssertionError: On every rank of the tensor group. It names the first layer or parameter
            that differs, and the likely cause.
    """
    if Team().degree == 1:
        raise UsageError(
            "At tensor degree 1 there is nothing to compare. Start the script with `vendor-layers "
            "run --ranks 2`, and call mpu.initialize_model_parallel(2) first."
        )
    random_state = RandomState()
    try:
        pair = _Pair(build_model, tolerance)
        pair.share_weights()
        pair.compare(run or _call, batch, reducer)
    finally:
        random_state.restore()


def _call(model: nn.Layer, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)


def _fresh(leaf: Any) -> Any:
    """A copy that collects a gradient of its own."""
    if isinstance(leaf, np.ndarray):
        leaf = paddle.to_tensor(leaf)
    if isinstance(leaf, Tensor):
        leaf = leaf.detach().clone()
        leaf.stop_gradient = not leaf.is_floating_point()
    return leaf


def _like(values: np.ndarray, tensor: Tensor) -> Tensor:
    return paddle.to_tensor(values).astype(tensor.dtype)


def _finish(model: nn.Layer) -> None:
    for listener in dict.fromkeys(map(listener_of, model.parameters())):
        if isinstance(listener, Completion):
            listener.finish()


class _Pair:
    """The two models. Every rank gathers all the ranks' tensors, so all reach one verdict."""

    def __init__(self, build_model: Callable[[], nn.Layer], tolerance: float | None) -> None:
        self.team = Team()
        self.parallel = self._build(build_model)
        with at_degree_one():
            self.dense = self._build(build_model)
        self.shards = dict(self.parallel.named_parameters())
        self.wholes = dict(self.dense.named_parameters())
        if self.shards.keys() != self.wholes.keys():
            odd = sorted(self.shards.keys() ^ self.wholes.keys())
            raise UsageError(f"Build the same parameters at every degree: {odd} are at one only.")
        self.layouts = {name: shard_of(shard).layout for name, shard in self.shards.items()}
        self.split_layouts = [x for x in dict.fromkeys(self.layouts.values()) if x.axis is not None]
        narrowest = min((p.element_size() for p in floating(self.wholes)), default=4)
        self.tolerance = _TOLERANCES[narrowest] if tolerance is None else tolerance

    @staticmethod
    def _build(build_model: Callable[[], nn.Layer]) -> nn.Layer:
        model = None if isinstance(build_model, nn.Layer) else build_model()
        if not isinstance(model, nn.Layer):
            raise UsageError("build_model must be a function that returns a new paddle.nn.Layer.")
        for layer in model.sublayers():
            if isinstance(layer, _DROPOUTS):
                layer.eval()
        return model

    def _fail(self, what: object, cause: str, found: Comparison | None = None) -> NoReturn:
        amount = f" by {found.error:.2g} (allowed: {self.tolerance:g})" if found else ""
        raise AssertionError(
            f"At tensor degree {self.team.degree}, {what} differs from dense{amount}.\n"
            f"Likely cause: {cause}"
        )

    def _gather(self, mine: np.ndarray | None) -> list[np.ndarray] | None:
        """Every rank's array, or None if some rank has none."""
        comm = self.team.comm
        counts = comm.gather_integers(-1 if mine is None else mine.ndim)
        if mine is None or len(set(counts)) > 1:
            return None
        columns = [comm.gather_integers(size) for size in mine.shape]
        shapes = [[column[rank] for column in columns] for rank in range(comm.size)]
        sizes = [math.prod(shape) for shape in shapes]
        flat = comm.all_gather(paddle.to_tensor(mine.ravel()), sizes).numpy()
        pieces = np.split(flat, np.cumsum(sizes)[:-1])
        return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]

    def _against(self, dense: np.ndarray, mine: np.ndarray | None) -> Comparison | None:
        pieces = self._gather(mine)
        if pieces is None:
            return None
        return Comparison.closest(dense, pieces, self.split_layouts, self.tolerance)

    @paddle.no_grad()
    def share_weights(self) -> None:
        noise = np.random.default_rng(0)
        for name, shard in self.shards.items():
            layout, dense = self.layouts[name], self.wholes[name]
            if layout.shape != tuple(dense.shape):
                self._fail(
                    f"parameter {name}, of whole shape {list(layout.shape)} and not {dense.shape},",
                    "it is split by hand. Say how with mpu.set_tensor_model_parallel_attributes.",
                )
            # The first rank's replica wins, as in GradientReducer's broadcast.
            whole = layout.merge(self._gather(to_array(shard)) or [])
            if shard.is_floating_point() and whole.size and (whole == whole.flat[0]).all():
                whole = whole + noise.normal(0, 0.1, whole.shape).astype(whole.dtype)
            dense.copy_(_like(whole, dense), False)
            if 0 not in shard.shape:
                shard.copy_(
                    _like(layout.take(whole, self.team.degree, self.team.rank), shard), False
                )

    def compare(self, run: Run, batch: Any, add_reducer: bool) -> None:
        if add_reducer and not any(map(listener_of, self.shards.values())):
            GradientReducer(self.parallel, broadcast=False)
        self.dense_trace, self.trace = Trace(self.dense), Trace(self.parallel)
        dense_batch, own_batch = (paddle.utils.map_structure(_fresh, batch) for _ in range(2))
        with at_degree_one():
            wanted = floating(run(self.dense, dense_batch))
        outputs = floating(run(self.parallel, own_batch))
        if not any(not output.stop_gradient for output in wanted) or len(outputs) != len(wanted):
            raise UsageError("The model, or `run`, must return a loss or outputs that can train.")
        results = list(map(self._compare_output, wanted, outputs))
        if not all(found.matches for found in results):
            with at_degree_one():
                again = floating(run(self.dense, paddle.utils.map_structure(_fresh, batch)))
            if not all(map(np.array_equal, map(to_array, again), map(to_array, wanted))):
                raise UsageError(
                    "The dense model gives different results on one batch, so it is random or "
                    "gives NaN. Turn its dropout off, for example with model.eval()."
                )
            self._blame_forward(next(found for found in results if not found.matches))
        self._backward(wanted, outputs, results)
        self._compare_gradients(floating(dense_batch), floating(own_batch))

    def _compare_output(self, dense: Tensor, output: Tensor) -> Comparison:
        found = self._against(to_array(dense), to_array(output))
        if found is None:
            self._fail(
                f"the output's shape {output.shape}, which is no split of {dense.shape},",
                "a gather or scatter is missing or repeated, or a size ignores the degree.",
            )
        return found

    def _blame_forward(self, result: Comparison) -> None:
        compared = {
            point: self._against(values, self.trace.values.get(point))
            for point, values in self.dense_trace.values.items()
        }
        # Inside a layer whose output is right, a partial sum or a new order is by design.
        right = {p.layer for p, c in compared.items() if c and c.matches and p.side == "output"}
        right -= {p.layer for p, c in compared.items() if c and not c.matches}
        for point, found in compared.items():
            if found and not found.matches and not any(map(point.is_inside, right)):
                if (point.layer, point.side) == ("", "input"):
                    self._fail("the batch", "the ranks were given different data.", found)
                where = ", which the code just before it computes," * (point.side == "input")
                self._fail(f"{point}{where}", diagnosis.activation_cause(found), found)
        self._fail("the result", diagnosis.activation_cause(result), result)

    def _backward(
        self, wanted: list[Tensor], outputs: list[Tensor], found: list[Comparison]
    ) -> None:
        """From the same random gradient, cut as the outputs are."""
        random = np.random.default_rng(1)
        dense_loss = loss = paddle.zeros([], "float32")
        for dense, output, result in zip(wanted, outputs, found, strict=True):
            values = to_array(dense)
            weights = random.uniform(-1, 1, values.shape) if values.size > 1 else values * 0 + 1
            weights = np.asarray(weights, values.dtype)
            cuts = diagnosis.splits(values, result.actual, self.split_layouts)
            way = [all(map(np.array_equal, cut, result.expected)) for cut in cuts].index(True)
            mine = diagnosis.splits(weights, result.actual, self.split_layouts)[way]
            dense_loss = dense_loss + _weighted_sum(dense, weights)
            loss = loss + _weighted_sum(output, mine[self.team.rank])
        with at_degree_one():
            dense_loss.backward()
            _finish(self.dense)
        loss.backward()
        _finish(self.parallel)

    def _parameter_gradients(self) -> Iterator[tuple[str, Comparison]]:
        dense = {}
        for name, parameter in self.wholes.items():
            if not parameter.stop_gradient:
                grad = gradient_or_zeros(parameter)
                record = record_of(self.shards[name])
                for axis in (*BATCH_AXES, CONTEXT) if listener_of(self.shards[name]) else ():
                    if (team := Team(axis=axis)).degree > 1 and axis not in record.distinct:
                        grad = team.comm.all_reduce(grad)
                        grad = grad / team.degree if axis in record.averaged else grad
                dense[name] = to_array(grad)
        largest = max((float(np.abs(grad).max(initial=0)) for grad in dense.values()), default=0)
        for name, grad in dense.items():
            pieces = self._gather(to_array(gradient_or_zeros(self.shards[name]))) or []
            layouts, least = [self.layouts[name]], largest * _NEGLIGIBLE_GRADIENT
            if found := Comparison.closest(grad, pieces, layouts, self.tolerance, least):
                yield name, found

    def _compare_gradients(self, dense_inputs: list[Tensor], inputs: list[Tensor]) -> None:
        wrong = {name: found for name, found in self._parameter_gradients() if not found.matches}
        wrong_inputs = []
        for dense, x in zip(dense_inputs, inputs, strict=True):
            found = self._against(
                to_array(gradient_or_zeros(dense)), to_array(gradient_or_zeros(x))
            )
            wrong_inputs += [found] if found and not found.matches else []
        if not wrong and not wrong_inputs:
            return
        # The last activation gradient before the first wrong parameter says where it began.
        origin: tuple[Point, Comparison] | None = None
        for point, values in [*self.dense_trace.gradients.items(), *((n, None) for n in wrong)]:
            if isinstance(point, Point) and values is not None:
                if found := self._against(values, self.trace.gradients.get(point)):
                    origin = None if found.matches else origin or (point, found)
            elif isinstance(point, str) and point in wrong:
                if origin is None:
                    marked = has_partial_gradient(self.shards[point])
                    cause = diagnosis.parameter_gradient_cause(wrong[point], marked)
                    self._fail(f"the gradient of parameter {point}", cause, wrong[point])
                break
        if origin is not None:
            cause = diagnosis.activation_gradient_cause(origin[1])
            first = next(iter(wrong), None)
            spoils = f" It spoils the gradient of {len(wrong)} parameter(s), such as {first}."
            self._fail(f"the gradient of {origin[0]}", cause + spoils * bool(wrong), origin[1])
        cause = diagnosis.activation_gradient_cause(wrong_inputs[0])
        self._fail("the gradient of the model's input", cause, wrong_inputs[0])


def _weighted_sum(x: Tensor, weights: np.ndarray) -> Tensor:
    factors = paddle.to_tensor(weights)
    return (x.astype(factors.dtype) * factors).sum().astype("float32")
