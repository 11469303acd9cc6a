from pathlib import Path

import pytest
import ranks

from vendor_layers.launch import launch

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    ("backend", "fate", "count", "victim", "message"),
    [
        ("cpu", "dies", 3, 2, "Lost rank 2 during all_reduce(sum) of float32 [4]"),
        ("cpu", "stalls", 2, 1, "Waited 2 s for rank 1 to join all_reduce"),
        ("native", "dies", 3, 1, "Lost rank 1 during all_reduce"),
        ("native", "stalls", 2, 1, "Waited 2 s for rank 1 to join all_reduce"),
    ],
)
def test_every_survivor_names_the_lost_rank(backend, fate, count, victim, message):
    command = [HERE / "failing_rank.py", backend, fate, victim]
    grace = 20 if fate == "dies" else 0.1
    outcome = launch(command, count, variables=ranks.variables(), timeout=120, grace=grace)
    for rank in set(range(count)) - {victim}:
        assert message in outcome.stdout[rank], outcome.failure
