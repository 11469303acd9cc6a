"""The kit as a pytest module: one test for each case, all from one launch of the ranks."""

from __future__ import annotations

from collections.abc import Callable

import pytest

from vendor_layers.testing.kit.cases import Case
from vendor_layers.testing.kit.session import FAILED, SKIPPED, Session


def test_conforms(
    case: Case, kit_session: Session, record_property: Callable[[str, object], None]
) -> None:
    verdict = kit_session.verdicts[case]
    record_property("status", verdict.status)
    record_property("emulated", kit_session.report["emulated"])
    for reason in verdict.reasons:
        record_property("reason", reason)
    if verdict.status == SKIPPED:
        pytest.skip(verdict.reasons[0])
    if verdict.status == FAILED:
        repeat = f"Repeat with: {kit_session.setup.command(case)}"
        call = [f"Smallest call: {verdict.call}"] if verdict.call else []
        pytest.fail("\n".join([*verdict.reasons, *call, repeat]), pytrace=False)
