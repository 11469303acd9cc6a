"""What each rank runs: the cases that the session asks for."""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from vendor_layers import mpu
from vendor_layers.core import settings
from vendor_layers.diagnostics.report import explain
from vendor_layers.errors import (
    CollectiveError,
    FallbackWarning,
    UnsupportedError,
    VendorLayersError,
)
from vendor_layers.resolver import resolve
from vendor_layers.tensors.deferred import pending_checks
from vendor_layers.tensors.dtypes import lacks_dtype
from vendor_layers.testing.kit import cases, check_axes, precision
from vendor_layers.testing.kit.case_run import CaseRun, NotApplicable
from vendor_layers.testing.kit.causes import KERNEL_RAISED, MISSING, Cause
from vendor_layers.testing.kit.check_blocks import check_block
from vendor_layers.testing.kit.check_collectives import (
    check_collective,
    check_integers,
    check_notes,
)
from vendor_layers.testing.kit.check_decoder import check_choice, check_decoder
from vendor_layers.testing.kit.check_layers import check_linear
from vendor_layers.testing.kit.check_loss_terms import check_loss_terms
from vendor_layers.testing.kit.check_mappings import check_mapping
from vendor_layers.testing.kit.check_operations import check_operation
from vendor_layers.testing.kit.check_products import check_product
from vendor_layers.testing.kit.check_transformer_block import check_transformer_block
from vendor_layers.testing.kit.check_update import check_update
from vendor_layers.testing.kit.check_vocabulary import (
    check_embedding,
    check_loss,
    check_parallel_matmul,
)
from vendor_layers.testing.kit.device import claims, load_failures
from vendor_layers.testing.kit.kernel_log import Kernel, KernelLog, Trace
from vendor_layers.testing.kit.views import has_views
from vendor_layers.testing.ranks import mailbox

_CHECKS: dict[str, Callable[[CaseRun], None]] = {
    **dict.fromkeys(cases.COLLECTIVES, check_collective),
    **dict.fromkeys(cases.INTEGERS, check_integers),
    **dict.fromkeys(cases.NOTES, check_notes),
    **dict.fromkeys(cases.MAPPINGS, check_mapping),
    **dict.fromkeys(cases.PRODUCTS, check_product),
    **dict.fromkeys(cases.LOSS_TERMS, check_loss_terms),
    **dict.fromkeys(cases.LINEARS, check_linear),
    **dict.fromkeys(cases.WHOLE_BLOCKS, check_transformer_block),
    "VocabParallelEmbedding": check_embedding,
    **dict.fromkeys(cases.UPDATES, check_update),
    "ParallelCrossEntropy": check_loss,
    "parallel_cross_entropy": check_loss,
    "parallel_matmul": check_parallel_matmul,
    **dict.fromkeys(cases.BLOCKS, check_block),
    "decoder": check_decoder,
    "choose_tokens": check_choice,
    **check_axes.CHECKS,
}
_WITH_FLOAT64 = ("cpu", "gpu", "rocm")
_NO_TRAINING = "training: the backend refuses it, so these cases end where backward would begin"
_LACKED = re.compile(r"(\w+) in (\w+): ")


def run_case(
    case: cases.Case, effort: str, seed: int = 0, log: KernelLog | None = None
) -> dict[str, Any]:
    if case.dtype != "float32" or not precision.rounds_products(resolve().device):
        return _run(CaseRun(case, effort, seed, log), case, log)
    with precision.full_precision():
        result = _run(CaseRun(case, effort, seed, log), case, log)
    # Whatever this rank has found, since the others go on.
    if precision.runs_again_in_tf32(case) and "error" in result:
        again = _run(CaseRun(case, effort, seed, log, in_tf32=True), case, log)
        if again.get("problems") and not result["problems"]:
            return again | {"problems": [f"in TF32, {problem}" for problem in again["problems"]]}
    return result


def _run(case_run: CaseRun, case: cases.Case, log: KernelLog | None) -> dict[str, Any]:
    device, lacking = case_run.dispatcher.device, _lacking(case.dtype)
    if lacking and case.subject not in claims():
        return {"unsupported": lacking, "problems": []}
    try:
        if case_run.quick and case.is_slow:
            raise NotApplicable("--quick leaves out sweeps, random calls and large sizes")
        if case.dtype == "float64" and device not in _WITH_FLOAT64:
            raise NotApplicable("float64 is checked only on the CPU and on GPUs")
        # References meet NaN on purpose. An exception in a PyLayer leaves gradients turned off.
        with np.errstate(all="ignore"), paddle.enable_grad():
            _CHECKS.get(case.subject, check_operation)(case_run)
        result = case_run.result()
    except NotApplicable as reason:
        return {"skipped": str(reason)}
    except Exception as error:  # a backend under test can raise anything
        refused = _NO_TRAINING if "cannot train: " in str(error) else lacking
        if refused and isinstance(error, UnsupportedError):
            case_run.expected.clear()
            return case_run.result() | ({} if case_run.problems else {"unsupported": refused})
        problems = [*case_run.problems, case_run.note_exception(error)]
        call = case_run.call or (None if case_run.running is None else str(case_run.running))
        result = {"problems": problems, "call": call, "cause": case_run.cause, "raised": True}
        result["collective_failed"] = isinstance(error, CollectiveError)
        pending_checks.dismiss()
    result |= _kernels(result, log)
    cause = result["cause"]
    if cause and cause.kind == MISSING:
        lacking = _lacking(cause.dtype)
    elif result["problems"] or result["ran"]:  # the backend's own code is judged in any dtype
        lacking = None
    return result | {"unsupported": lacking} if lacking else result


def _lacking(dtype: str) -> str | None:
    device = resolve().device
    return f"{dtype}: {device} has no matmul for it" if lacks_dtype(dtype, device) else None


def _kernels(result: dict[str, Any], log: KernelLog | None) -> dict[str, Any]:
    trace = log.read() if log else Trace()
    if settings.emulated() is None:
        return {"kernels": list(trace.on_device), "on_host": list(trace.on_host)}
    # The emulator records what its card lacks, and goes on where the card would raise.
    found = {reason: _LACKED.match(reason) for reason in result.get("fallbacks", ())}
    lacked = {Kernel(*match.groups()): reason for reason, match in found.items() if match}
    on_host = [kernel for kernel, reason in lacked.items() if "would raise" not in reason]
    result = {"problems": result["problems"], "cause": result["cause"]}
    if (fatal := [k for k in lacked if k not in on_host]) and not result["problems"]:
        kind = MISSING if "no such kernel" in lacked[fatal[0]] else KERNEL_RAISED
        result = {"problems": [lacked[fatal[0]]], "cause": Cause(kind, *fatal[0])}
    result["fallbacks"] = [reason for reason, match in found.items() if not match]
    return result | {"kernels": list(trace.on_device - set(lacked)), "on_host": on_host}


def main(folder: Path) -> None:
    plan = mailbox.read(folder / "plan")
    warnings.simplefilter("ignore", FallbackWarning)  # the results hold them
    paddle.disable_signal_handler()  # which hangs if a kernel has corrupted the heap
    log = KernelLog(Path(plan["logs"]) / mailbox.RANK)

    def answer(fields: list[str]) -> tuple[dict[str, Any], bool]:
        case = cases.Case(*fields)
        log.start()
        check_axes.use_mesh_for(case.subject, plan["tensor"])
        result = run_case(case, plan["effort"], plan["seed"], log)
        return result, "raised" not in result

    try:
        mpu.initialize_model_parallel(plan["tensor"])
    except VendorLayersError as error:
        mailbox.greet(folder, {"refused": str(error)})
        raise
    report: dict[str, Any] = explain().to_dict() | {"claims": claims(), "views": has_views()}
    report["notes"] += [precision.NOTE] * precision.rounds_products(report["device"])
    greeting = {"report": report, "cases": cases.all_cases(), "not_loaded": load_failures()}
    mailbox.greet(folder, greeting | {"group": mpu.get_tensor_model_parallel_src_rank()})
    mailbox.serve(folder, answer)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
