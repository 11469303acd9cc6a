"""The kit's own test: it finds every planted fault, and none in a right backend."""

import contextlib
import re
import sys
import tempfile
from pathlib import Path

import paddle
import plugins
import pytest
from honest_backend import Honest
from planted import FAULTS
from support import variables

from vendor_layers import Backend, mpu
from vendor_layers.comm import mailboxes
from vendor_layers.testing.kit import cases, verdicts, worker

pytestmark = pytest.mark.ranks(2)
OnTrial = None


@contextlib.contextmanager
def installed(backend, monkeypatch):
    """In the running ranks, since a launch for each fault would take far longer than the kit."""
    monkeypatch.setattr(sys.modules[__name__], "OnTrial", backend)
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.syspath_prepend(plugins.register(Path(folder), on_trial=f"{__name__}:OnTrial"))
        with variables(VENDOR_LAYERS_BACKEND="on_trial"):
            yield


def failures(pattern):
    group = mpu.get_tensor_model_parallel_group()
    chosen = [case for case in cases.all_cases() if re.search(pattern, str(case))]
    assert chosen
    for case in chosen:
        results = mailboxes.exchange(group, "a verdict", worker.run_case(case, cases.USUAL))
        verdict = verdicts.merge(results, [0, 0])
        if verdict.status == verdicts.FAILED:
            yield case, verdict


def test_the_library_is_large():
    assert len(FAULTS) >= 60


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_found(name, monkeypatch):
    backend, pattern = FAULTS[name]
    if not re.search(r"(float|int)\d\d$", pattern):
        pattern += ".*float32$"
    with installed(backend, monkeypatch):
        _, verdict = next(failures(pattern), (None, None))
    assert verdict, "the kit passed it"
    # An exception would be a slip in the fault's own code, and would prove nothing.
    assert not re.search(r"\w(Error|Exception):", " ".join(verdict.reasons))


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("the_norm_is_wrong_beyond_width_64", r"rms_norm\(x=float32\[1, 65\] trained, weight="),
        ("a_chunked_scatter_deals_out_each_chunk", r"x=float32\[2050, 1\], weight=float32\[1, 1\]"),
    ],
)
def test_a_failure_gives_the_smallest_call(name, call, monkeypatch):
    backend, pattern = FAULTS[name]
    with installed(backend, monkeypatch):
        _, verdict = next(failures(f"{pattern}-float32"))
    assert re.search(call, verdict.call)


@pytest.mark.parametrize(
    "variants", ["plain", pytest.param("(?!huge).*", id="all", marks=pytest.mark.exhaustive)]
)
def test_honest_rounding_is_no_fault(variants, monkeypatch):
    with installed(Honest, monkeypatch):
        found = list(failures(f"^(rms_norm|attention)-{variants}-(float32|bfloat16)$"))
    assert not [(str(case), verdict.reasons, verdict.call) for case, verdict in found]


@pytest.mark.parametrize(("error", "found"), [(0, []), (2e-4, ["matmul-plain-float32"])])
@pytest.mark.ranks(2, emulate="xpu", devices=[2, 3], env={"XPU_BLACK_LIST": "cos"})
def test_tf32_is_no_fault_on_an_xpu_and_hides_none(error, found, monkeypatch):
    class Card(Backend):
        def matmul(self, a, b, transpose_a, transpose_b, bias, precision):
            out = paddle.matmul(a, b, transpose_a, transpose_b) * (1 + error)
            return out if bias is None else out + bias

    with installed(Card, monkeypatch):
        assert [str(case) for case, _ in failures("^(matmul|attention)-plain-float32")] == found
