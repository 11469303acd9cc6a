"""A Paddle without its sequence-parallel module, and a fused kernel for one degree only."""

import os
import sys
import tempfile
from pathlib import Path

import paddle
import plugins
import pytest
from paddle.distributed import fleet

if os.environ.get("HIDE_SEQUENCE_PARALLEL"):  # before our layers are imported
    vars(fleet.utils).pop("sequence_parallel_utils", None)
    sys.modules["paddle.distributed.fleet.utils.sequence_parallel_utils"] = None

from support import close, degree, draw, fill, share, tensor, variables

import vendor_layers as vl

pytestmark = pytest.mark.ranks(2, 4, env={"HIDE_SEQUENCE_PARALLEL": "1"})


def assert_row_sequence_layer_is_right():
    x, weight, grad = draw(8, 2, 16), draw(16, 8), draw(8, 2, 8)
    layer, given = vl.RowSequenceParallelLinear(16, 8, None, False, True), tensor(share(x, 2))
    fill(layer.weight, weight)
    out = layer(given)
    out.backward(tensor(share(grad, 0)))
    close(out, share(x @ weight, 0))
    close(given.grad, share(grad @ weight.T, 2))


def test_our_layers_serve_without_paddles_module():
    assert vl.Linear(8, 8)(paddle.ones([8])).shape == [8]
    assert_row_sequence_layer_is_right()
    assert "sequence_parallel_utils" in vl.explain().to_dict()["notes"][-1]


def test_a_kernel_is_used_only_at_its_degree():
    with tempfile.TemporaryDirectory() as folder, variables():
        sys.path.append(str(plugins.register(Path(folder), picky="fake_backends:TwoRanksOnly")))
        assert_row_sequence_layer_is_right()
        report = vl.explain().to_dict()
    assert report["operations"]["matmul_reduce_scatter"]["calls"] == (degree() == 2)
    reasons = [fallback["reason"] for fallback in report["fallbacks"]]
    assert reasons == ([] if degree() == 2 else ["its kernel runs at degree 2, not 4"])
