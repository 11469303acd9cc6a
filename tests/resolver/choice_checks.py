"""A Paddle without its sequence-parallel module, and a fused kernel for one degree only."""

import sys
import tempfile
import warnings
from pathlib import Path

import paddle
import plugins
import ranks
from paddle.distributed import fleet

vars(fleet.utils).pop("sequence_parallel_utils", None)  # before our layers are imported
sys.modules["paddle.distributed.fleet.utils.sequence_parallel_utils"] = None

from support import close, degree, draw, fill, share, tensor, variables  # noqa: E402

import vendor_layers as vl  # noqa: E402


def assert_row_sequence_layer_is_right():
    x, weight, grad = draw(8, 2, 16), draw(16, 8), draw(8, 2, 8)
    layer, given = vl.RowSequenceParallelLinear(16, 8, None, False, True), tensor(share(x, 2))
    fill(layer.weight, weight)
    out = layer(given)
    out.backward(tensor(share(grad, 0)))
    close(out, share(x @ weight, 0))
    close(given.grad, share(grad @ weight.T, 2))


def check_our_layers_serve_without_paddles_module():
    assert vl.Linear(8, 8)(paddle.ones([8])).shape == [8]
    assert_row_sequence_layer_is_right()
    assert "sequence_parallel_utils" in vl.explain().to_dict()["notes"][-1]


def check_a_kernel_is_used_only_at_its_degree():
    with tempfile.TemporaryDirectory() as folder, variables():
        sys.path.append(str(plugins.register(Path(folder), picky="fake_backends:TwoRanksOnly")))
        assert_row_sequence_layer_is_right()
        report = vl.explain().to_dict()
    assert report["operations"]["matmul_reduce_scatter"]["calls"] == (degree() == 2)
    reasons = [fallback["reason"] for fallback in report["fallbacks"]]
    assert reasons == ([] if degree() == 2 else ["its kernel runs at degree 2, not 4"])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    vl.mpu.initialize_model_parallel(paddle.distributed.get_world_size())
    ranks.main(globals())
