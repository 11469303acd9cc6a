"""A rank that dies is named by its neighbour on each axis, long before any deadline."""

import json
from pathlib import Path

import pytest
import ranks
from meshes import named

from vendor_layers.launch import launch


@pytest.mark.parametrize("mesh", [{"expert": 2, "pipeline": 2}, {"context": 2, "y": 2}], ids=named)
def test_the_survivors_name_it(mesh):
    command = [Path(__file__).with_name("dying_rank.py"), json.dumps(mesh)]
    variables = ranks.variables(VENDOR_LAYERS_TIMEOUT="300")
    outcome = launch(command, 4, variables=variables, timeout=120, grace=20)
    assert all("Lost rank" in output for output in outcome.stdout[:3]), outcome.failure
    assert "rank 3" in outcome.stdout[2]
