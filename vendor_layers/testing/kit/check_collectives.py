"""Every call of a communicator. What only moves must arrive exactly, and so must integer sums."""

from __future__ import annotations

import time
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from vendor_layers.ops.declaration import Axis, Choose, Draw, Family, Sample
from vendor_layers.testing.kit.arrays import FORMATS, stored
from vendor_layers.testing.kit.call import Call
from vendor_layers.testing.kit.case_run import CaseRun, Finding
from vendor_layers.testing.kit.cases import HUGE
from vendor_layers.testing.kit.examine import examine
from vendor_layers.testing.kit.expectation import Expectation
from vendor_layers.testing.kit.subject import PerRank, Subject

Array = np.ndarray
_AXES = {"rows": Axis((2, 1, 3)), "width": Axis((3, 1, 8))}
_HUGE_BYTES = 9 * 2**20  # so that half of it is still past a chunk of 4 MB
_BUCKET_BYTES = 33 * 2**20  # past the buckets in which gradients are commonly summed
_MANY_CALLS = 270  # past a counter of 8 bits
_LATE_SECONDS = 0.01


def _extremes(values: Array, dtype: str) -> Array:
    """From near the least of the dtype to near its most, with room for a sum, and infinities."""
    if dtype not in FORMATS:
        shifts = np.arange(values.size) % (8 * values.itemsize)
        return values >> shifts.reshape(values.shape).astype(dtype)
    _, least, most = FORMATS[dtype]
    values = values * np.geomspace(least * 2**6, most / 2**6, values.size).reshape(values.shape)
    values.flat[[3, 11]] = np.inf, -np.inf
    return values


class _Collective:
    """A sample has `x` and the call's own arguments. Options are words of a variant's name."""

    def __init__(self, case_run: CaseRun) -> None:
        self.case_run, self.comm = case_run, case_run.communicator()
        self.rank, self.size = case_run.rank, case_run.degree

    def arguments(self, rows: int, choose: Choose) -> tuple[list[int], dict[str, Any]]:
        """Each rank's rows, when a share has about `rows`, and the other arguments."""
        raise NotImplementedError

    def call(self, x: Tensor, **options: Any) -> Any:
        raise NotImplementedError

    def result(self, x: PerRank, **options: Any) -> Any:
        raise NotImplementedError

    def shares(self, rows: int, choose: Choose) -> list[int] | None:
        form = choose("even", "uneven", "lopsided")
        if form == "uneven":  # earlier ranks take the remainder
            return [rows] * (self.size - 1) + [max(0, rows - 1)]
        return [0, *range(rows + 1, rows + self.size)] if form == "lopsided" else None

    def sample(self, variant: str, draw: Draw) -> Sample:
        def choose(*options: Any) -> Any:
            return next((word for word in options if word in variant.split("_")), options[0])

        dtype = self.case_run.dtype
        lengths, options = self.arguments(0 if variant == "empty" else 2, choose)
        row: tuple[int, ...] = {"large": (3, 15001), "vector": ()}.get(variant, (3, 5))
        if variant == HUGE:
            is_bucket = (self.case_run.subject, dtype) == ("all_reduce", "float32")
            size = _BUCKET_BYTES if is_bucket else _HUGE_BYTES
            row = (size // stored(np.zeros(1), dtype).itemsize // max(lengths) + 1,)
        terms = [draw() if variant == "scalar" else draw(length, *row) for length in lengths]
        if "extremes" in variant:
            terms = [_extremes(term, dtype) for term in terms]
        elif variant in ("negative_max", "positive_min"):  # a reduction must not start from zero
            terms = [np.abs(term) * (1 if "positive" in variant else -1) for term in terms]
        return Sample({"x": PerRank(terms), **options})

    def sized(self, draw: Draw, choose: Choose, rows: int, width: int) -> Sample:
        lengths, options = self.arguments(rows, choose)
        return Sample({"x": PerRank(draw(length, width) for length in lengths), **options})

    def allowance(self, **arguments: Any) -> Any:
        return 0.0

    def finished(self, start: Any, x: Tensor) -> Any:
        """With another under way, which ends first, if the variant says so."""
        if self.case_run.variant != "two_started":
            return start(x)()
        other = paddle.zeros(x.shape, x.dtype)
        first, second = start(x), start(other)
        second()
        return first()


class _Reduction(_Collective):
    def allowance(self, **arguments: Any) -> Any:
        """Each addition may be rounded to the dtype."""
        if self.case_run.dtype not in FORMATS or arguments.get("op", "sum") != "sum":
            return 0.0
        sizes = PerRank(np.abs(np.nan_to_num(term, posinf=0, neginf=0)) for term in arguments["x"])
        step = FORMATS[self.case_run.dtype].step
        return self.result(**arguments | {"x": sizes}) * step * (self.size - 1)


def _total(terms: PerRank) -> Array:
    return np.sum(terms, axis=0, dtype=terms[0].dtype)


class _AllReduce(_Reduction):
    def arguments(self, rows: int, choose: Choose) -> tuple[list[int], dict[str, Any]]:
        op, how = choose("sum", "sum", "max", "min"), choose("copy", "overwrite", "started")
        started = how == "started" and op == "sum"
        options = {"op": op, "overwrite": how != "copy", "started": started}
        return [rows * self.size] * self.size, options

    def call(self, x: Tensor, **options: Any) -> Any:
        if options["started"]:
            return self.finished(self.comm.start_all_reduce, x)
        return self.comm.all_reduce(x, options["op"], overwrite=options["overwrite"])

    def result(self, x: PerRank, **options: Any) -> Any:
        return _total(x) if options["op"] == "sum" else getattr(np, options["op"])(x, axis=0)


class _ReduceScatter(_Reduction):
    def arguments(self, rows: int, choose: Choose) -> tuple[list[int], dict[str, Any]]:
        sizes, started = self.shares(rows, choose), choose("waited", "started") == "started"
        length = rows * self.size if sizes is None else sum(sizes)
        return [length] * self.size, {"sizes": sizes, "started": started}

    def call(self, x: Tensor, **options: Any) -> Any:
        sizes = options["sizes"]
        if options["started"]:
            return self.finished(lambda term: self.comm.start_reduce_scatter(term, sizes), x)
        return self.comm.reduce_scatter(x, sizes)

    def result(self, x: PerRank, **options: Any) -> Any:
        return _runs(_total(x), options["sizes"], self.size)[self.rank]


def _runs(values: Array, sizes: list[int] | None, count: int) -> list[Array]:
    return np.split(values, count if sizes is None else np.cumsum(sizes)[:-1])


class _AllGather(_Collective):
    def arguments(self, rows: int, choose: Choose) -> tuple[list[int], dict[str, Any]]:
        sizes, started = self.shares(rows, choose), choose("waited", "started") == "started"
        return sizes or [rows] * self.size, {"sizes": sizes, "started": started}

    def call(self, x: Tensor, **options: Any) -> Any:
        sizes = options["sizes"]
        if options["started"]:
            return self.finished(lambda part: self.comm.start_all_gather(part, sizes), x)
        return self.comm.all_gather(x, sizes)

    def result(self, x: PerRank, **options: Any) -> Any:
        return np.concatenate(x)


class _Broadcast(_Collective):
    def arguments(self, rows: int, choose: Choose) -> tuple[list[int], dict[str, Any]]:
        sources = {"last": self.size - 1, "first": 0, "middle": self.size // 2}
        return [rows] * self.size, {"source": sources[choose(*sources)]}

    def call(self, x: Tensor, **options: Any) -> Any:
        return self.comm.broadcast(x, options["source"])

    def result(self, x: PerRank, **options: Any) -> Any:
        return x[options["source"]]


class _AllToAll(_Collective):
    """`counts[i][j]` rows go from rank i to rank j."""

    def arguments(self, rows: int, choose: Choose) -> tuple[list[int], dict[str, Any]]:
        form, ranks = choose("even", "uneven", "lopsided"), range(self.size)
        counts = {
            "even": None,
            "uneven": [[rows + 2 * i + j for j in ranks] for i in ranks],
            # The first rank gets nothing.
            "lopsided": [[(rows + i) * j for j in ranks] for i in ranks],
        }[form]
        stated = choose("unstated", "stated") == "stated" and counts is not None
        lengths = [rows * self.size] * self.size if counts is None else list(map(sum, counts))
        started = choose("waited", "started") == "started"
        return lengths, {"counts": counts, "stated": stated, "started": started}

    def call(self, x: Tensor, **options: Any) -> Any:
        counts = options["counts"]
        received = [row[self.rank] for row in counts] if options["stated"] else None
        sizes = counts and counts[self.rank], received
        if options["started"]:
            return self.finished(lambda rows: self.comm.start_all_to_all(rows, *sizes), x)
        return self.comm.all_to_all(x, *sizes)

    def result(self, x: PerRank, **options: Any) -> Any:
        counts = options["counts"] or [None] * self.size
        pairs = zip(x, counts, strict=True)
        return np.concatenate([_runs(sent, sizes, self.size)[self.rank] for sent, sizes in pairs])


class _Send(_Collective):
    """Round a ring, which one rank starts."""

    def arguments(self, rows: int, choose: Choose) -> tuple[list[int], dict[str, Any]]:
        step = 1 if choose("forwards", "backwards") == "forwards" else -1
        return [rows] * self.size, {"step": step}

    def call(self, x: Tensor, **options: Any) -> Any:
        step = options["step"]
        starts = self.rank == (0 if step > 0 else self.size - 1)
        if starts:
            self.comm.send(x, (self.rank + step) % self.size)
        out = self.comm.receive(x.shape, x.dtype, (self.rank - step) % self.size)
        if not starts:
            self.comm.send(x, (self.rank + step) % self.size)
        return out

    def result(self, x: PerRank, **options: Any) -> Any:
        return x[(self.rank - options["step"]) % self.size]


class _StartedTransfers(_Send):
    """Round a ring, which all ranks start at once."""

    def call(self, x: Tensor, **options: Any) -> Any:
        ahead, behind = ((self.rank + sign * options["step"]) % self.size for sign in (1, -1))

        def start(block: Tensor) -> Any:
            sends, receives = [(block, ahead)], [(block.shape, block.dtype, behind)]
            if self.case_run.variant == "both_ways":
                sends.append((paddle.zeros([1], "float32"), behind))
                receives.append(([1], "float32", ahead))
            return self.comm.start_transfers(sends, receives)

        return self.finished(start, x)[0]


_FORMS: dict[str, type[_Collective]] = {
    "all_reduce": _AllReduce,
    "all_gather": _AllGather,
    "reduce_scatter": _ReduceScatter,
    "broadcast": _Broadcast,
    "all_to_all": _AllToAll,
    "send": _Send,
    "start_transfers": _StartedTransfers,
}


def check_collective(case_run: CaseRun) -> None:
    collective = _FORMS[case_run.subject](case_run)
    subject = Subject(
        case_run.subject,
        collective.call,
        collective.sample,
        lambda **arguments: (collective.result(**arguments), tuple),
        Family(_AXES, collective.sized, lambda rows, width: rows * width * case_run.degree**2),
        # The vendors' libraries do not agree on the max or min of a NaN.
        non_finite=("plain", "uneven", "started"),
        allowance=collective.allowance,
        differentiable=False,
        communicates=True,
        replicated=(0,) if case_run.subject in ("all_reduce", "all_gather", "broadcast") else (),
        overwrites=lambda **arguments: ("x",) if arguments.get("overwrite") else (),
        counted=False,
    )
    if case_run.variant == "many":
        _check_many(case_run, subject)
    else:
        examine(case_run, subject)


def _check_many(case_run: CaseRun, subject: Subject) -> None:
    """Back to back, with each rank late in turn, so that one can run ahead of another."""
    samples = [
        Expectation(case_run, subject, subject.sample("plain", case_run.drawing()))
        for _ in range(7)
    ]
    calls = [Call(expected, note="in a long run of calls") for expected in samples]
    results = []
    for index in range(_MANY_CALLS):
        if index % 90 == case_run.rank:
            time.sleep(_LATE_SECONDS)
        results.append(calls[index % len(calls)].forward())
    for index, outputs in enumerate(results):
        calls[index % len(calls)].check_outputs(outputs)
    for call in calls:
        case_run.report(call.finding and Finding(call.finding.call, call.finding.problems[:1]))


def check_notes(case_run: CaseRun) -> None:
    """Round a ring. All post a run of them before any reads, so posting must not wait."""
    comm, rank, size = case_run.communicator(), case_run.rank, case_run.degree
    for count in (1, 20, 3):
        case_run.running = call = f"{count} calls of post_note, and then of read_note"
        for index in range(count):
            comm.post_note({"from": rank, "rows": [index, None, "é" * index]}, (rank + 1) % size)
        source = (rank - 1) % size
        found = [comm.read_note(source) for _ in range(count)]
        if found != [{"from": source, "rows": [i, None, "é" * i]} for i in range(count)]:
            case_run.report(Finding(call, [f"the notes of rank {source} arrived as {found!r}"]))


def check_integers(case_run: CaseRun) -> None:
    comm = case_run.communicator()
    # The same value again on some ranks, and then past each width that might be used on the way.
    rounds = [[7] * case_run.degree, [7] * (case_run.degree - 1) + [0]]
    for first in (-1, 2**8, 2**16, 2**24 + 1, 2**31, 2**32, 2**53 + 1, -(2**62)):
        rounds.append([first + 2 * rank for rank in range(case_run.degree)])
    for values in rounds:
        case_run.running = call = f"gather_integers({values[case_run.rank]})"
        found = comm.gather_integers(values[case_run.rank])
        if found != tuple(values) or not all(isinstance(value, int) for value in found):
            case_run.report(Finding(call, [f"the result is {found!r}, not {tuple(values)}"]))
