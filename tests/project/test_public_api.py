"""Everything in a release's snapshot must still be there, and take the same calls."""

import json
from pathlib import Path

import public_api
import pytest

import vendor_layers as vl

SNAPSHOTS = sorted(Path(__file__).parent.glob("api-*.json"))


def takes_the_same_calls(old, new):
    """New parameters may follow the old ones, if they are optional."""
    if not isinstance(old, list) or not isinstance(new, list):
        return old == new
    added = new[len(old) :]
    return new[: len(old)] == old and all(d or kind.startswith("VAR") for _, kind, d in added)


def breaks(snapshot):
    released, now = json.loads(snapshot.read_text()), public_api.describe()
    return [
        f"{name}: {old} became {now[name]}" if name in now else f"{name} is gone"
        for name, old in released.items()
        if name not in now or not takes_the_same_calls(old, now[name])
    ]


@pytest.mark.parametrize("snapshot", SNAPSHOTS, ids=lambda path: path.stem)
def test_a_released_api_holds(snapshot):
    assert breaks(snapshot) == []


def test_the_snapshot_notices_a_lost_name_a_new_default_and_a_new_required_argument(monkeypatch):
    monkeypatch.setattr(vl.mpu, "__all__", [name for name in vl.mpu.__all__ if name != "divide"])
    monkeypatch.setattr(vl.checkpoint.save, "__defaults__", (0,))
    monkeypatch.setattr(vl.mpu.GradientReducer, "finish", lambda self, wait: None)
    found = "\n".join(breaks(SNAPSHOTS[0]))
    for expected in ("mpu.divide is gone", "checkpoint.save:", "GradientReducer.finish:"):
        assert expected in found


def test_the_next_snapshot_would_hold_in_another_process():
    assert not [name for name, value in public_api.describe().items() if " at 0x" in str(value)]
