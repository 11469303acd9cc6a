import re
from pathlib import Path

import pytest
import ranks

from vendor_layers.launch import launch
from vendor_layers.testing.emulator.variables import emulation_of

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    ("backend", "fate", "count", "victim", "message"),
    [
        ("cpu", "dies", 3, 2, "Lost rank 2 during all_reduce(sum) of float32 [4]"),
        ("cpu", "stalls", 2, 1, "Waited 2 s for rank 1 to join all_reduce"),
        ("native", "dies", 3, 1, "Lost rank 1 during all_reduce"),
        ("native", "stalls", 2, 1, "Waited 2 s for rank 1 to join all_reduce"),
        ("cpu", "dies", 3, 1, "Lost rank 1 during transfer from rank 1"),
        ("cpu", "stalls", 2, 0, "Waited 2 s for rank 0 to join transfer"),
        ("native", "dies", 3, 2, "Lost rank 2 during transfer from rank 2"),
        ("npu", "dies", 3, 1, "Lost rank 1 during all_to_all"),
        ("npu", "stalls", 2, 1, "Waited 2 s for rank 1 to join transfer"),
    ],
)
def test_every_survivor_names_the_lost_rank(backend, fate, count, victim, message):
    call = "receive" if "transfer" in message else re.search(r"all_\w+", message)[0]
    command = [HERE / "failing_rank.py", backend, fate, victim, call]
    grace = 20 if fate == "dies" else 0.1
    options = {
        "variables": ranks.variables(),
        "emulation": emulation_of("npu" if backend == "npu" else None),
    }
    outcome = launch(command, count, timeout=120, grace=grace, **options)
    for rank in set(range(count)) - {victim}:
        assert message in outcome.stdout[rank], outcome.failure
