"""What each rank runs: the cases of a plan, with one line of JSON for each."""

from __future__ import annotations

import faulthandler
import json
import sys
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import paddle

from vendor_layers import mpu
from vendor_layers.comm import rendezvous
from vendor_layers.errors import CollectiveError, FallbackWarning, VendorLayersError
from vendor_layers.report import explain
from vendor_layers.testing.kit import cases, check_collectives, check_layers, check_operations
from vendor_layers.testing.kit.trial import NotApplicable, Trial

_CHECKS: dict[str, Callable[[Trial], None]] = {
    **dict.fromkeys(cases.COLLECTIVES, check_collectives.check_collective),
    **dict.fromkeys(cases.MAPPINGS, check_collectives.check_mapping),
    **dict.fromkeys(cases.LINEARS, check_layers.check_linear),
    "VocabParallelEmbedding": check_layers.check_embedding,
    "ParallelCrossEntropy": check_layers.check_loss,
    "parallel_matmul": check_layers.check_parallel_matmul,
}
_WITH_FLOAT64 = ("cpu", "gpu", "rocm")
_AGREEMENT_SECONDS = 2.0


def _run(case: cases.Case) -> tuple[dict[str, Any], bool]:
    """The result, and whether the ranks are still in step."""
    trial = Trial(case)
    try:
        if case.dtype == "float64" and trial.selection.device not in _WITH_FLOAT64:
            raise NotApplicable("float64 is checked only on the CPU and on GPUs")
        _CHECKS.get(case.subject, check_operations.check_operation)(trial)
    except NotApplicable as reason:
        return {"skipped": str(reason)}, True
    except Exception as error:  # a backend under test can raise anything
        traceback.print_exc()
        summary = f"{type(error).__name__}: {str(error).strip()[-600:]}"
        result = {"problems": [*trial.problems, summary], "raised": True}
        return result, not isinstance(error, CollectiveError) and _all_raised(case, trial)
    return trial.result(), True


def _all_raised(case: cases.Case, trial: Trial) -> bool:
    if trial.degree == 1:
        return True
    board = rendezvous.Board(mpu.get_tensor_model_parallel_group(), f"kit/{case}")
    board.post(None)
    return not board.wait(_AGREEMENT_SECONDS)


def main(folder: Path) -> None:
    plan = json.loads((folder / "plan.json").read_text())
    warnings.simplefilter("ignore", FallbackWarning)  # the results hold them
    with (folder / f"{paddle.distributed.get_rank()}.jsonl").open("w", buffering=1) as results:
        try:
            mpu.initialize_model_parallel(plan["tensor"])
        except VendorLayersError as error:
            print(json.dumps({"refused": str(error)}), file=results)
            raise
        group = mpu.get_tensor_model_parallel_src_rank()
        print(json.dumps({"report": explain().to_dict(), "group": group}), file=results)
        for case in (cases.Case(*fields) for fields in plan["cases"]):
            # Unlike a thread of ours, this fires even while a kernel holds the interpreter's lock.
            faulthandler.dump_traceback_later(plan["timeout"], exit=True)
            result, in_step = _run(case)
            print(json.dumps(result), file=results)
            if not in_step:
                sys.exit(1)
        # Rank 0 holds the store, which the other groups may still need.
        if paddle.distributed.get_world_size() > 1:
            rendezvous.exchange(paddle.distributed.get_group(0), "the end of the kit", None)
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
