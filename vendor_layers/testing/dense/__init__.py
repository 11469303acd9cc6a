"""Compares a user's parallel model with the same model on one rank."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
import paddle
from paddle import Tensor, nn

from vendor_layers.comm import mailboxes
from vendor_layers.errors import UsageError
from vendor_layers.mesh.axes import (
    BATCH_AXES,
    CONTEXT,
    EXPERT,
    PIPELINE,
    TENSOR,
    TENSOR_X,
    TENSOR_Y,
    at_degree_one,
    current_mesh,
)
from vendor_layers.mesh.degrees import Degrees
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.mesh.random import RandomState
from vendor_layers.mesh.records import has_partial_gradient, has_reducer, record_of, splits_of
from vendor_layers.paddle_internals import pipeline
from vendor_layers.paddle_internals.groups import all_ranks
from vendor_layers.pipeline.schedules import pipeline_schedule
from vendor_layers.testing.dense import diagnosis, weights
from vendor_layers.testing.dense.diagnosis import Comparison
from vendor_layers.testing.dense.trace import Point, Trace, floating, to_array
from vendor_layers.training.gradient_hooks import listener_of
from vendor_layers.training.gradient_sync import GradientSync
from vendor_layers.training.gradients import gradient_or_zeros
from vendor_layers.training.reducer import GradientReducer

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
        batch: A tensor, a tuple of arguments or a dict of keywords; for fleet's `PipelineLayer`,
            the inputs and the labels. It is whole, and differs only between data ranks. Under
            context parallel the model, or `run`, takes its share.
        run: `run(model, batch)` returns the loss or outputs, in place of calling the model.
        reducer: Complete the gradients with a `GradientReducer`, if `build_model` makes none.
            Pass False if your training loop reads gradients with no reducer or optimizer.
        tolerance: The largest error, as a fraction of a tensor's largest value. By default 1e-4
            for float32, 1e-9 for float64 and 5e-2 for 16 bits.

    Raises:
        AssertionError: On every rank. It names the first layer or parameter
            that differs, and the likely cause.
    """
    mesh = current_mesh()
    if mesh.size(TENSOR, CONTEXT, PIPELINE, EXPERT) == 1:
        raise UsageError(
            "At tensor degree 1 there is nothing to compare. Start the script with `vendor-layers "
            "run --ranks 2`, and call mpu.initialize_model_parallel(2) first."
        )
    random_state = RandomState()
    try:
        pair = _Pair(build_model, tolerance, _is_alike_along_context(batch))
        pair.share_weights()
        pair.compare(run, batch, reducer)
    finally:
        random_state.restore()


def _call(model: nn.Layer, batch: Any) -> Any:
    if isinstance(model, pipeline.PipelineLayer) and (loss := pipeline.loss_function(model)):
        return loss(model(batch[0]), batch[1])
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)


def _fresh(leaf: Any, trained: bool = True) -> Any:
    """A copy that collects a gradient of its own."""
    if isinstance(leaf, np.ndarray):
        leaf = paddle.to_tensor(leaf)
    if isinstance(leaf, Tensor):
        leaf = leaf.detach().clone()
        leaf.stop_gradient = not (trained and leaf.is_floating_point())
    return leaf


def _is_alike_along_context(batch: Any) -> bool:
    """If not, the caller has cut the batch already, and the ranks' gradients just add up."""
    leaves = [leaf for leaf in map(_fresh, paddle.utils.flatten(batch)) if isinstance(leaf, Tensor)]
    digest = zlib.crc32(b"".join(to_array(leaf).tobytes() for leaf in leaves))
    peers = ParallelGroup(axis=CONTEXT)
    return peers.degree == 1 or len(set(peers.tell(digest, "a comparison of batches"))) == 1


def _of_every_rank(value: Any) -> list[Any]:
    return mailboxes.exchange(all_ranks(), "assert_matches_dense", value)


@contextmanager
def _one_verdict() -> Iterator[None]:
    """Every rank raises the failure of the earliest stage that has one."""
    failure = None
    try:
        yield
    except AssertionError as error:
        failure = current_mesh().rank(PIPELINE), str(error)
    if failures := list(filter(None, _of_every_rank(failure))):
        raise AssertionError(min(failures, key=lambda found: found[0])[1])


def _finish(model: nn.Layer) -> None:
    for listener in dict.fromkeys(map(listener_of, model.parameters())):
        if isinstance(listener, GradientSync) and not listener.is_automatic:
            listener.finish()


class _Pair:
    """The two models. Every rank gathers all the ranks' tensors, so all reach one verdict."""

    def __init__(
        self, build_model: Callable[[], nn.Layer], tolerance: float | None, spans_context: bool
    ) -> None:
        mesh, self.spans_context = current_mesh(), spans_context
        self.peers = ParallelGroup.along(TENSOR, *[CONTEXT] * spans_context)
        self.parallel = self._build(build_model)
        is_staged = isinstance(self.parallel, pipeline.PipelineLayer)
        self.stages = ParallelGroup(axis=PIPELINE) if is_staged else ParallelGroup.alone()
        # The data ranks stay, since the loss that balances experts spans them.
        kept = (*BATCH_AXES, *[PIPELINE] * (not is_staged))
        self.on_one_rank = functools.partial(at_degree_one, kept)
        with self.on_one_rank():
            self.dense = self._build(build_model)
        self.shards, self.wholes = map(weights.parameters_of, (self.parallel, self.dense))
        held = set(self.shards)
        if is_staged:
            held.update(*_of_every_rank(list(self.shards)))
        if odd := sorted(self.wholes.keys() ^ held):
            raise UsageError(f"Build the same parameters at every degree: {odd} are at one only.")
        layouts = (split.shard.layout for p in self.shards.values() for split in splits_of(p))
        grid = mesh.size(CONTEXT) if spans_context else 1, mesh.size(TENSOR_Y), mesh.size(TENSOR_X)
        self.cuts = diagnosis.Cuts(tuple(dict.fromkeys(layouts)), grid)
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
        degrees = current_mesh().degrees
        mesh = f"tensor degree {degrees.tensor}" if degrees == Degrees(degrees.tensor) else degrees
        raise AssertionError(
            f"At {mesh}, {what} differs from dense{amount}.\nLikely cause: {cause}"
        )

    def _gather(self, mine: np.ndarray | None) -> list[np.ndarray] | None:
        """Every rank's array, or None if some rank has none."""
        if self.peers.degree == 1:
            return None if mine is None else [mine]
        comm = self.peers.comm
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
        """The closest way to cut `dense`, or None if the ranks' shapes are no split of it."""
        pieces = self._gather(mine)
        if pieces is None:
            return None
        scale, is_whole = diagnosis.peak(dense) or 1.0, all(p.shape == dense.shape for p in pieces)
        cuts = self.cuts.of(dense, pieces)
        ways = [Comparison(pieces, cut, is_whole, scale, self.tolerance) for cut in cuts]
        return min(ways, key=lambda way: way.error, default=None)

    def _inside(self, dense: np.ndarray, mine: np.ndarray | None) -> Comparison | None:
        """For an activation. Runs of several sequences, end to end, are no run of the whole."""
        found = self._against(dense, mine)
        is_cut = self.cuts.grid[0] > 1 and found and not found.matches and found.is_reordered
        return None if is_cut else found

    def share_weights(self) -> None:
        with _one_verdict():
            for name, shard in self.shards.items():
                if (shape := weights.whole_shape(shard)) != (dense := self.wholes[name].shape):
                    self._fail(
                        f"parameter {name}, of whole shape {shape} and not {dense},",
                        "it is split by hand. Say how with "
                        "mpu.set_tensor_model_parallel_attributes.",
                    )
        weights.share(self.shards, self.wholes, self.peers, self.stages)

    def compare(self, run: Run | None, batch: Any, add_reducer: bool) -> None:
        if add_reducer and not any(map(has_reducer, self.shards.values())):
            GradientReducer(self.parallel, broadcast=False)
        self.dense_trace, self.trace = Trace(self.dense), Trace(self.parallel)
        if self.stages.degree > 1:
            return self._compare_stages(run, batch)
        run = run or _call
        dense_batch, own_batch = (paddle.utils.map_structure(_fresh, batch) for _ in range(2))
        with self.on_one_rank():
            wanted = floating(run(self.dense, dense_batch))
        outputs = floating(run(self.parallel, own_batch))
        if not any(not output.stop_gradient for output in wanted) or len(outputs) != len(wanted):
            raise UsageError("The model, or `run`, must return a loss or outputs that can train.")
        self._backward(wanted, outputs, self._compare_outputs(run, batch, wanted, outputs))
        with _one_verdict():
            return self._compare_gradients(floating(dense_batch), floating(own_batch))

    def _compare_stages(self, run: Run | None, batch: Any) -> None:
        """A schedule runs backward too, so there is one loss, and no gradient for the batch."""
        if run is not None or not isinstance(batch, tuple | list) or len(batch) != 2:
            raise UsageError("For a pipeline, pass (inputs, labels) as the batch, and no `run`.")
        own = paddle.utils.map_structure(lambda x: _fresh(x, trained=False), tuple(batch))
        count = self.stages.degree if self.parallel.get_num_virtual_stages() > 1 else 1
        count = 2 * self.stages.degree if pipeline.is_v_shaped(self.parallel) else count
        schedule = pipeline_schedule(self.parallel, count)
        loss = schedule.forward_backward_pipeline(iter([own] * count), None)
        _finish(self.parallel)
        with self.on_one_rank():
            wanted = _call(self.dense, own)
        self._compare_outputs(_call, own, [wanted.reshape([])], [loss])
        with self.on_one_rank():
            wanted.backward()
            _finish(self.dense)
        with _one_verdict():
            self._compare_gradients([], [])

    def _compare_outputs(
        self, run: Run, batch: Any, wanted: list[Tensor], outputs: list[Tensor]
    ) -> list[Comparison]:
        with _one_verdict():
            results = list(map(self._compare_output, wanted, outputs))
        wrong = [found for found in results if not found.matches]
        if not any(_of_every_rank(bool(wrong))):
            return results
        with self.on_one_rank():
            again = floating(run(self.dense, paddle.utils.map_structure(_fresh, batch)))
        if not all(map(np.array_equiv, map(to_array, again), map(to_array, wanted))):
            raise UsageError(
                "The dense model gives different results on one batch, so it is random or "
                "gives NaN. Turn its dropout off, for example with model.eval()."
            )
        with _one_verdict():
            if wrong:
                self._blame_forward(wrong[0])
        return results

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
            point: self._inside(values, self.trace.values.get(point))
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
        if self.stages.rank == self.stages.degree - 1:
            self._fail("the result", diagnosis.activation_cause(result), result)

    def _backward(
        self, wanted: list[Tensor], outputs: list[Tensor], found: list[Comparison]
    ) -> None:
        """From the same random gradient, cut as the outputs are."""
        random = np.random.default_rng(1)
        dense_loss = loss = paddle.zeros([], "float32")
        for dense, output, result in zip(wanted, outputs, found, strict=True):
            values = to_array(dense)
            factors = random.uniform(-1, 1, values.shape) if values.size > 1 else values * 0 + 1
            factors = np.asarray(factors, values.dtype)
            cuts = self.cuts.of(values, result.actual)
            way = [all(map(np.array_equal, cut, result.expected)) for cut in cuts].index(True)
            mine = self.cuts.of(factors, result.actual)[way]
            dense_loss = dense_loss + _weighted_sum(dense, factors)
            loss = loss + _weighted_sum(output, mine[self.peers.rank])
        with self.on_one_rank():
            dense_loss.backward()
            _finish(self.dense)
        loss.backward()
        _finish(self.parallel)

    def _parameter_gradients(self) -> Iterator[tuple[str, Comparison]]:
        dense, apart = {}, (*BATCH_AXES, *[CONTEXT] * (not self.spans_context))
        for name, shard in self.shards.items():
            if not shard.stop_gradient:
                grad, record = gradient_or_zeros(self.wholes[name]), record_of(shard)
                for axis in apart if listener_of(shard) else ():
                    peers = ParallelGroup(axis=axis)
                    if peers.degree > 1 and axis not in record.distinct:
                        grad = peers.comm.all_reduce(grad)
                        grad = grad / peers.degree if axis in record.averaged else grad
                dense[name] = grad
        peaks = {name: diagnosis.peak(to_array(grad)) for name, grad in dense.items()}
        least = max(peaks.values(), default=0) * _NEGLIGIBLE_GRADIENT
        for name, grad in dense.items():
            shard = self.shards[name]
            actual = self._gather(to_array(gradient_or_zeros(shard))) or []
            expected = self._gather(to_array(weights.own_shard(grad, shard))) or []
            is_shared = len({(piece.shape, piece.tobytes()) for piece in expected}) == 1
            scale = max(peaks[name], least) or 1.0
            yield name, Comparison(actual, expected, is_shared, scale, self.tolerance)

    def _compare_gradients(self, dense_inputs: list[Tensor], inputs: list[Tensor]) -> None:
        wrong = {name: found for name, found in self._parameter_gradients() if not found.matches}
        wrong_inputs = []
        for dense, x in zip(dense_inputs, inputs, strict=True):
            grad = gradient_or_zeros(x)
            if self.cuts.grid[0] > 1:  # each rank has that of its own tokens
                grad = ParallelGroup(axis=CONTEXT).comm.all_reduce(grad)
            found = self._against(to_array(gradient_or_zeros(dense)), to_array(grad))
            wrong_inputs += [found] if found and not found.matches else []
        if not wrong and not wrong_inputs:
            return
        # The last activation gradient before the first wrong parameter says where it began.
        origin: tuple[Point, Comparison] | None = None
        name = first = next(iter(wrong), None)  # unless another has its turn on this stage
        for point, values in self.dense_trace.gradients.items():
            if isinstance(point, Point) and values is not None:
                if found := self._inside(values, self.trace.gradients.get(point)):
                    origin = None if found.matches else origin or (point, found)
            elif isinstance(point, str) and point in wrong:
                name = point
                break
        if origin is not None:
            cause = diagnosis.activation_gradient_cause(origin[1])
            spoils = f" It spoils the gradient of {len(wrong)} parameter(s), such as {first}."
            self._fail(f"the gradient of {origin[0]}", cause + spoils * bool(wrong), origin[1])
        if name is not None:
            is_marked = has_partial_gradient(self.shards[name])
            cause = diagnosis.parameter_gradient_cause(wrong[name], is_marked)
            self._fail(f"the gradient of parameter {name}", cause, wrong[name])
        cause = diagnosis.activation_gradient_cause(wrong_inputs[0])
        self._fail("the gradient of the model's input", cause, wrong_inputs[0])


def _weighted_sum(x: Tensor, values: np.ndarray) -> Tensor:
    factors = paddle.to_tensor(values)
    return (x.astype(factors.dtype) * factors).sum().astype("float32")
