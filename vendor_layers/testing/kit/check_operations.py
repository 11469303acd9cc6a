"""Any declared operation, from its declaration alone."""

from __future__ import annotations

from vendor_layers import ops
from vendor_layers.testing.kit.case_run import CaseRun
from vendor_layers.testing.kit.examine import examine
from vendor_layers.testing.kit.subject import Subject


def check_operation(case_run: CaseRun) -> None:
    operation = ops.declarations()[case_run.subject]
    subject = Subject(
        operation.name,
        operation.function,
        operation.sample,
        operation.reference,
        operation.family,
        non_finite=(operation.variants[0], *operation.non_finite),
        statistics=operation.statistics,
        tolerances=operation.tolerances,
    )
    examine(case_run, subject)
