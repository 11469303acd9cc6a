"""Any declared operation, from its declaration alone."""

from __future__ import annotations

from dataclasses import replace

from vendor_layers import ops
from vendor_layers.testing.kit.case_run import CaseRun, NotApplicable
from vendor_layers.testing.kit.cases import ROUNDED
from vendor_layers.testing.kit.examine import examine
from vendor_layers.testing.kit.subject import Subject
from vendor_layers.training.precision import matmul_precision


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
    if operation.may_round and case_run.variant == ROUNDED:
        case_run.require_claimed()
        if case_run.dispatcher.backend.precision_refusal("bfloat16"):
            raise NotApplicable('the backend has no matmul_precision("bfloat16") here')
        usual = "plain" if "plain" in operation.variants else operation.variants[0]
        subject = replace(
            subject,
            function=matmul_precision("bfloat16")(operation.function),
            sample=lambda _, draw: operation.sample(usual, draw),
            non_finite=(ROUNDED,) * (usual in subject.non_finite),
            tolerances=dict.fromkeys(operation.tolerances, operation.tolerances["bfloat16"]),
        )
    examine(case_run, subject)
