"""How failures are put down to causes, and kept from deciding other cases. No rank is started."""

import re
from unittest import mock

import paddle
import pytest

from vendor_layers.errors import BackendError
from vendor_layers.testing.kit import causes, session, work_list
from vendor_layers.testing.kit.cases import Case
from vendor_layers.testing.kit.causes import Cause
from vendor_layers.testing.kit.kernel_log import Kernel, Trace
from vendor_layers.testing.kit.verdicts import FAILED, PASSED, SKIPPED, CaseVerdict

LOST = Cause(causes.KERNEL_RAISED, "matmul", "float32", "the device is lost")
CRASH = Cause(causes.CRASHED, "matmul", "float32", "SIGSEGV")


class Device:
    """In place of a launch. A case's variant says what it does to the process."""

    script, launches = (), 0

    def __init__(self, setup):
        Device.launches += 1
        self.has_run = self.has_failed = False
        self.is_usable, self.lasting = True, None
        cases = [(f"subject{n}", variant, "float32") for n, variant in enumerate(self.script)]
        self.greetings = [{"report": {}, "cases": cases, "not_loaded": []}]

    def run(self, case):
        if case.variant == "interrupts":
            raise KeyboardInterrupt
        own = {"crashes": CRASH, "raises": LOST, "sticks": LOST}.get(case.variant)
        cause = self.lasting or own
        self.lasting = self.lasting or {"sticks": LOST, "corrupts": CRASH}.get(case.variant)
        self.has_run, self.is_usable = True, cause != CRASH
        self.has_failed |= cause is not None
        if cause is None:
            return CaseVerdict(PASSED, kernels={Kernel("matmul", "float32")})
        return CaseVerdict(FAILED, [cause.message], cause=cause)

    def close(self):
        pass


def run(monkeypatch, *script):
    monkeypatch.setattr(session, "_Ranks", Device)
    monkeypatch.setattr(Device, "script", script)
    monkeypatch.setattr(Device, "launches", 0)
    (done := session.Session(session.Setup(1, 1, 60))).run(re.compile(""))
    return done


@pytest.mark.parametrize(
    ("script", "is_unstable"),
    [
        (["crashes"] * 9 + ["fine"], False),
        (["sticks", "fine", "fine"], True),
        (["fine", "sticks", "fine", "raises", "sticks", "fine"], True),
        (["corrupts", "fine", "crashes", "fine"], True),
        (["fine", *["raises"] * 9, "fine"], False),
    ],
)
def test_each_case_gets_the_verdict_that_it_has_alone(monkeypatch, script, is_unstable):
    done = run(monkeypatch, *script)
    alone = [PASSED if variant in ("fine", "corrupts") else FAILED for variant in script]
    assert [verdict.status for verdict in done.verdicts.values()] == alone
    kinds = [entry["kind"] for entry in work_list.to_dict(done)["causes"]]
    assert (causes.UNSTABLE in kinds) == is_unstable


def test_a_known_cause_costs_no_further_launch(monkeypatch):
    done = run(monkeypatch, "fine", *["raises"] * 50)
    (entry,) = work_list.to_dict(done)["causes"]
    assert (Device.launches, len(entry["cases"])) == (1, 50)


def test_an_interrupted_run_keeps_what_it_found(monkeypatch):
    done = run(monkeypatch, "raises", "interrupts", "fine")
    assert [verdict.status for verdict in done.verdicts.values()] == [FAILED, SKIPPED, SKIPPED]
    assert done.was_interrupted


def test_paddles_errors_name_a_kernel():
    matmul, add = Kernel("matmul", "float32"), Kernel("add", "float32")

    def cause(action, *ran):
        with pytest.raises((RuntimeError, ValueError)) as caught:
            action()
        return causes.cause_of(caught.value, "Linear", Trace(ran))[:3]

    half = paddle.ones([2, 2], "float16")
    assert cause(lambda: paddle.nn.functional.softmax(half)) == (
        causes.MISSING,
        "softmax",
        "float16",
    )
    mismatched = paddle.ones([2, 3])
    assert cause(lambda: mismatched @ mismatched, add, matmul) == (causes.KERNEL_RAISED, *matmul)
    assert cause(lambda: int("x"), matmul) == (causes.RAISED, "Linear", "")
    empty = RuntimeError("Tensor holds no memory. [Hint: holder_ should not be null.]")
    found = causes.cause_of(empty, "Linear", Trace([matmul, None, add]))
    assert found[:3] == (causes.NO_RESULT, *matmul)


def test_wrong_results_of_several_subjects_share_their_kernel():
    done = session.Session(session.Setup(1, 1, 60))
    for subject, kernels in {
        "a": "add exp",
        "b": "exp",
        "c": "add",
        "ok": "add",
        "ok2": "add",
    }.items():
        verdict = CaseVerdict(PASSED, kernels={Kernel(name, "float32") for name in kernels.split()})
        if "ok" not in subject:
            verdict.status, verdict.cause = FAILED, Cause(causes.WRONG, subject)
        done.verdicts[Case(subject, "plain", "float32")] = verdict
    found = [(entry["name"], entry["blocks"]) for entry in work_list.to_dict(done)["causes"]]
    assert found == [("exp in float32", {"a": 1, "b": 1}), ("c", {"c": 1})]


def test_ranks_that_cannot_start_again_leave_a_report(monkeypatch):
    monkeypatch.setattr(session.Session, "_restart", mock.Mock(side_effect=BackendError("No card")))
    done = run(monkeypatch, "crashes", "fine")
    kinds = [entry["kind"] for entry in work_list.to_dict(done)["causes"]]
    assert kinds == [causes.NOT_LOADED, causes.CRASHED]


def test_a_kernel_that_is_seldom_wrong_is_suspected_from_three_subjects():
    done, matmul = session.Session(session.Setup(1, 1, 60)), Kernel("matmul", "float16")
    for n in range(10):
        cause = Cause(causes.WRONG, str(n)) if n < 3 else None
        verdict = CaseVerdict(FAILED if cause else PASSED, kernels={matmul}, cause=cause)
        done.verdicts[Case(str(n), "plain", "float16")] = verdict
    assert [entry["name"] for entry in work_list.to_dict(done)["causes"]] == ["matmul in float16"]
