"""A backend's matrix products, plain and fused, with a bound on the error of each value."""

from __future__ import annotations

from typing import Any

import numpy as np
from paddle import Tensor

from vendor_layers.backend import FUSED_COLLECTIVES
from vendor_layers.ops.declaration import Axis, Choose, Draw, Family, Reference, Sample, graded
from vendor_layers.parallel.tensor.matmuls import Matmuls
from vendor_layers.tensors import contiguous
from vendor_layers.testing.kit import measure
from vendor_layers.testing.kit.arrays import FORMATS, rounded
from vendor_layers.testing.kit.case_run import CaseRun, NotApplicable
from vendor_layers.testing.kit.cases import HUGE
from vendor_layers.testing.kit.examine import examine
from vendor_layers.testing.kit.subject import PerRank, Subject, replaced
from vendor_layers.training.precision import matmul_precision

Array = np.ndarray
# Ascend's fused kernels take an inner size of 256 or more.
_AXES = {
    "rows": Axis((6, 1, 2, 5, 17)),
    "inner": Axis((256, 3, 16, 37)),
    "columns": Axis((8, 2, 19, 64)),
}
_SIZES = {
    "square": (256, 256, 256),
    "one_row": (1, 264, 72),
    "one_row_transposed": (1, 264, 72),
    "positive": (6, 6000, 8),
    "bfloat16_matmul": (18, 4100, 24),
    "large_weight": (5, 520, 1030),
    HUGE: (530, 2100, 1040),
}


def _operands(variant: str, draw: Draw, dtype: str, rows_times: int) -> tuple[Array, Array]:
    rows, inner, columns = _SIZES.get(variant, (18, 264, 40))
    rows *= rows_times
    a, b = draw(rows, inner), draw(inner, columns, scale=inner**-0.5)
    most, is_narrow = FORMATS[dtype].most, dtype == "float16"
    if variant == "graded":
        a, b = graded(draw, rows, inner), graded(draw, columns, inner).T / 16
    elif variant == "tiny":
        a *= 2.0**-8 if is_narrow else 2.0**-60
    elif variant == "large":  # beyond float16, for the dtypes that go there
        a *= 2.0**9 if is_narrow else 2.0**60
    elif variant == "positive":  # a narrow accumulator stops growing
        a, b = np.abs(a), np.abs(b)
    elif variant == "sparse":
        a, b = a * (a > 1), b * (b > 0)
        a[1], a[:, 100:200], b[:, 2] = 0, 0, 0
    elif variant == "overflow":  # which must give infinity, and not the largest number
        a[1], b[:, 2] = most / 8, 1
        b[:, :2], b[:, 3:] = 0, 0
    elif variant == "bfloat16_matmul":  # rounding these changes nothing, so only sums can differ
        a, b = rounded(a, "bfloat16"), rounded(b, "bfloat16")
        a[-1] *= 2.0**40  # float16 is no stand-in
    return a, b


class _Product:
    """The sum over some ranks of `a @ b`, plus an addend. Subclasses give it a method's form."""

    def __init__(self, case_run: CaseRun) -> None:
        self.case_run = case_run
        self.name = case_run.subject.removesuffix("_operand")  # which is judged by its products
        self.ranks = case_run.degree if self.name in FUSED_COLLECTIVES else 1
        self.comm = [case_run.communicator()] if self.name in FUSED_COLLECTIVES else []
        self.rows_times = self.ranks if self.name == "matmul_reduce_scatter" else 1

    def as_sample(self, pairs: list[tuple[Array, Array]], draw: Draw, choose: Choose) -> Sample:
        raise NotImplementedError

    def terms(self, **arguments: Any) -> tuple[list[tuple[Array, Array]], Any]:
        """The products whose sum this rank must return, and what is added to them."""
        raise NotImplementedError

    def call(self, **arguments: Any) -> Any:
        return self.case_run.dispatcher.attempt(self.name, *arguments.values(), *self.comm)

    def sample(self, variant: str, draw: Draw) -> Sample:
        dtype = self.case_run.dtype
        pairs = [_operands(variant, draw, dtype, self.rows_times) for _ in range(self.ranks)]
        # An addend of the size of the products, so that neither hides the other.
        scale = 2.0**-8 if variant == "graded" else min(1.0, np.abs(pairs[0][0]).max())
        return self.as_sample(pairs, lambda *shape: draw(*shape, scale=scale), self._by_variant)

    def _by_variant(self, *options: Any) -> Any:
        """Options are named like the variants that ask for them."""
        variant = self.case_run.variant.removeprefix("one_row_")
        return variant if variant in options else options[0]

    def sized(self, draw: Draw, choose: Choose, rows: int, inner: int, columns: int) -> Sample:
        pairs = [
            (draw(rows * self.rows_times, inner), draw(inner, columns, scale=inner**-0.5))
            for _ in range(self.ranks)
        ]
        return self.as_sample(pairs, draw, choose)

    def elements(self, rows: int, inner: int, columns: int) -> int:
        return self.ranks * (rows * inner + inner * columns + rows * columns) // 2

    def reference(self, **arguments: Any) -> Reference:
        pairs, addend = self.terms(**arguments)
        return sum(a @ b for a, b in pairs) + addend, tuple

    def allowance(self, **arguments: Any) -> Any:
        """A float32 accumulator, and a step of the dtype each time that a result is stored."""
        pairs, addend = self.terms(**arguments)
        dtype = self.case_run.dtype
        results = sum(np.abs(a @ b) for a, b in pairs)
        terms = sum(_root_of_squares(a, b) for a, b in pairs)
        summing = measure.summing_tolerance(dtype, pairs[0][0].shape[1])
        summing = self.case_run.tolerance if self.case_run.in_tf32 else summing
        # Paddle's own bfloat16 matmul rounds its result, so a backend's may.
        step = FORMATS["bfloat16" if arguments.get("precision") == "bfloat16" else dtype].step
        addends_step = FORMATS["float32"].step if self.case_run.variant == "float32_total" else step
        storing = (len(pairs) + 1) * (step * results + addends_step * np.abs(addend))
        allowed = summing * (terms + results) + storing + len(pairs) * FORMATS[dtype].least
        return np.where(results > FORMATS[dtype].most, 0, allowed)


def _root_of_squares(a: Array, b: Array) -> Array:
    """The size that a sum's terms give it when they do not cancel."""
    return np.sqrt(np.minimum(a * a, 1e300) @ (b * b))


class _MatmulCheck(_Product):
    def as_sample(self, pairs: list[tuple[Array, Array]], draw: Draw, choose: Choose) -> Sample:
        ((a, b),) = pairs
        form = choose("upright", "transposed", "transposed_a", "transposed_both")
        turns_a = form in ("transposed_a", "transposed_both")
        turns_b = form in ("transposed", "transposed_both")
        arguments = {
            "a": a.T if turns_a else a,
            "b": b.T if turns_b else b,
            "transpose_a": turns_a,
            "transpose_b": turns_b,
            "bias": draw(b.shape[1]) if choose("bias", "no_bias") == "bias" else None,
            "precision": "bfloat16" if self.case_run.variant == "bfloat16_matmul" else "float32",
        }
        return Sample(arguments)

    def sized(self, draw: Draw, choose: Choose, rows: int, inner: int, columns: int) -> Sample:
        sample = super().sized(draw, choose, rows, inner, columns)
        if not choose(False, False, False, True) or not _may_round(self.case_run):
            return sample
        operands = {name: rounded(sample.arguments[name], "bfloat16") for name in "ab"}
        return replaced(sample, **operands, precision="bfloat16")

    def terms(self, **arguments: Any) -> tuple[list[tuple[Array, Array]], Any]:
        a, b = (arguments[n].T if arguments[f"transpose_{n}"] else arguments[n] for n in "ab")
        return [(a, b)], 0 if arguments["bias"] is None else arguments["bias"]

    def call(self, **arguments: Any) -> Any:
        if self.case_run.variant == "after_bfloat16_matmul":  # which may leave rounded copies
            super().call(**arguments | {"precision": "bfloat16"})
        if arguments["precision"] == "bfloat16":  # as a layer hands them over
            with matmul_precision("bfloat16"):
                products = Matmuls(self.case_run.dispatcher)
            arguments |= {name: products.operand(arguments[name]) for name in "ab"}
        return super().call(**arguments)


def _may_round(case_run: CaseRun) -> bool:
    backend = case_run.dispatcher.backend
    return case_run.dtype == "float32" and not backend.precision_refusal("bfloat16")


class _MatmulBias(_Product):
    def as_sample(self, pairs: list[tuple[Array, Array]], draw: Draw, choose: Choose) -> Sample:
        ((x, weight),) = pairs
        return Sample({"x": x, "weight": weight, "bias": draw(weight.shape[1])})

    def terms(self, **arguments: Any) -> tuple[list[tuple[Array, Array]], Any]:
        return [(arguments["x"], arguments["weight"])], arguments["bias"]


class _Accumulation(_Product):
    """Its result is what `total` holds afterwards, whatever the method returns."""

    def as_sample(self, pairs: list[tuple[Array, Array]], draw: Draw, choose: Choose) -> Sample:
        ((x, grad),) = pairs
        # A wide total is there to keep small additions to a large sum.
        wide = ("total",) if self.case_run.variant == "float32_total" else ()
        total = draw(len(x), grad.shape[1]) * (64 if wide else 1)
        return Sample({"x": x.T, "grad": grad, "total": total}, wide=wide)

    def terms(self, **arguments: Any) -> tuple[list[tuple[Array, Array]], Any]:
        return [(arguments["x"].T, arguments["grad"])], arguments["total"]

    def call(self, **arguments: Any) -> Tensor | None:
        total = arguments["total"]
        if not total.is_contiguous():  # a gradient never is
            total = contiguous(total)
        alias = total.detach()  # as a reducer's bucket holds it
        return None if super().call(**arguments | {"total": total}) is None else alias


class _Fused(_Product):
    def as_sample(self, pairs: list[tuple[Array, Array]], draw: Draw, choose: Choose) -> Sample:
        turned = choose("upright", "transposed") == "transposed"
        weights = PerRank(weight.T if turned else weight for _, weight in pairs)
        inputs = PerRank(x for x, _ in pairs)
        return Sample({"x": inputs, "weight": weights, "transpose_weight": turned})

    def terms(self, **arguments: Any) -> tuple[list[tuple[Array, Array]], Any]:
        inputs = arguments["x"]
        weights = [w.T if arguments["transpose_weight"] else w for w in arguments["weight"]]
        if self.name == "all_gather_matmul":
            return [(np.concatenate(inputs), weights[self.case_run.rank])], 0
        if self.name == "matmul_reduce_scatter":
            inputs = [self.case_run.share(x, 0) for x in inputs]
        return list(zip(inputs, weights, strict=True)), 0


class _Gathering(_Fused):
    def reference(self, **arguments: Any) -> Reference:
        return (super().reference(**arguments)[0], np.concatenate(arguments["x"])), tuple

    def allowance(self, **arguments: Any) -> Any:
        return super().allowance(**arguments), 0.0


_FORMS: dict[str, type[_Product]] = {
    "matmul": _MatmulCheck,
    "matmul_operand": _MatmulCheck,
    "all_gather_matmul": _Gathering,
    "matmul_reduce_scatter": _Fused,
    "matmul_all_reduce": _Fused,
    "fused_matmul_bias": _MatmulBias,
    "accumulate_weight_gradient": _Accumulation,
}


def check_product(case_run: CaseRun) -> None:
    name = case_run.subject
    case_run.require_claimed()
    product = _FORMS[name](case_run)
    if case_run.dispatcher.device == "cpu" and case_run.dtype in ("float16", "bfloat16"):
        raise NotApplicable("on the CPU, the core widens 16-bit operands before any product")
    if case_run.variant.endswith("bfloat16_matmul") and not _may_round(case_run):
        raise NotApplicable('the backend has no matmul_precision("bfloat16") here')
    subject = Subject(
        name,
        product.call,
        product.sample,
        product.reference,
        Family(_AXES, product.sized, product.elements),
        non_finite=("plain", "one_row", "sparse", "transposed", "transposed_a", "bfloat16_matmul"),
        statistics=(0,) if case_run.variant == "float32_total" else (),
        allowance=product.allowance,
        differentiable=False,
        communicates=name in FUSED_COLLECTIVES,
        replicated=(0,) if name == "matmul_all_reduce" else (),
        overwrites=lambda **arguments: arguments.keys() & {"total"},
        rounds=4 if name == "matmul" else 1 if name in FUSED_COLLECTIVES else 2,
    )
    examine(case_run, subject)
