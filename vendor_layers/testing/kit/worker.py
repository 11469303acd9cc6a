"""What each rank runs: the cases that the session asks for."""

from __future__ import annotations

import sys
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from vendor_layers import mpu
from vendor_layers.backend import OPERATIONS
from vendor_layers.diagnostics.report import explain
from vendor_layers.errors import CollectiveError, FallbackWarning, VendorLayersError
from vendor_layers.layers import PORTABLE
from vendor_layers.resolver import resolve
from vendor_layers.testing.kit import cases, check_axes
from vendor_layers.testing.kit.case_run import CaseRun, NotApplicable, summary
from vendor_layers.testing.kit.check_collectives import check_collective, check_integers
from vendor_layers.testing.kit.check_layers import check_linear
from vendor_layers.testing.kit.check_loss_terms import check_loss_terms
from vendor_layers.testing.kit.check_mappings import check_mapping
from vendor_layers.testing.kit.check_operations import check_operation
from vendor_layers.testing.kit.check_products import check_product
from vendor_layers.testing.kit.check_update import check_update
from vendor_layers.testing.kit.check_vocabulary import (
    check_embedding,
    check_loss,
    check_parallel_matmul,
)
from vendor_layers.testing.kit.views import has_views
from vendor_layers.testing.ranks import mailbox

_CHECKS: dict[str, Callable[[CaseRun], None]] = {
    **dict.fromkeys(cases.COLLECTIVES, check_collective),
    **dict.fromkeys(cases.INTEGERS, check_integers),
    **dict.fromkeys(cases.MAPPINGS, check_mapping),
    **dict.fromkeys(cases.PRODUCTS, check_product),
    **dict.fromkeys(cases.LOSS_TERMS, check_loss_terms),
    **dict.fromkeys(cases.LINEARS, check_linear),
    "VocabParallelEmbedding": check_embedding,
    **dict.fromkeys(cases.UPDATES, check_update),
    "ParallelCrossEntropy": check_loss,
    "parallel_matmul": check_parallel_matmul,
    **check_axes.CHECKS,
}
_WITH_FLOAT64 = ("cpu", "gpu", "rocm")


def run_case(case: cases.Case, effort: str, seed: int = 0) -> dict[str, Any]:
    case_run = CaseRun(case, effort, seed)
    try:
        if case_run.quick and case.is_slow:
            raise NotApplicable("--quick leaves out sweeps, random calls and large sizes")
        if case.dtype == "float64" and case_run.dispatcher.device not in _WITH_FLOAT64:
            raise NotApplicable("float64 is checked only on the CPU and on GPUs")
        with np.errstate(all="ignore"):  # references meet NaN and overflow on purpose
            _CHECKS.get(case.subject, check_operation)(case_run)
    except NotApplicable as reason:
        return {"skipped": str(reason)}
    except Exception as error:  # a backend under test can raise anything
        traceback.print_exc()
        call = case_run.call or (None if case_run.running is None else str(case_run.running))
        result = {"problems": [*case_run.problems, summary(error)], "call": call, "raised": True}
        return result | {"collective_failed": isinstance(error, CollectiveError)}
    return case_run.result()


def _claims() -> list[str]:
    """The operations and layers for which the backend has code of its own."""
    dispatcher = resolve()
    operations = [name for name in OPERATIONS if isinstance(dispatcher.implementations[name], str)]
    chosen = {name: dispatcher.backend.layer(name, ours) for name, ours in PORTABLE.items()}
    own = [
        name for name, cls in chosen.items() if isinstance(cls, type) and cls is not PORTABLE[name]
    ]
    return operations + own


def main(folder: Path) -> None:
    plan = mailbox.read(folder / "plan")
    warnings.simplefilter("ignore", FallbackWarning)  # the results hold them

    def answer(fields: list[str]) -> tuple[dict[str, Any], bool]:
        case = cases.Case(*fields)
        check_axes.use_mesh_for(case.subject, plan["tensor"])
        result = run_case(case, plan["effort"], plan["seed"])
        return result, "raised" not in result

    try:
        mpu.initialize_model_parallel(plan["tensor"])
    except VendorLayersError as error:
        mailbox.greet(folder, {"refused": str(error)})
        raise
    report = explain().to_dict() | {"claims": _claims(), "views": has_views()}
    mailbox.greet(folder, {"report": report, "group": mpu.get_tensor_model_parallel_src_rank()})
    mailbox.serve(folder, answer)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
