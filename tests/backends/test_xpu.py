"""The XPU backend on the stand-in `paddle_xpu`, at two ranks."""

import contextlib
from unittest import mock

import pytest
import ranks
from support import close, draw, fill, reference, share, tensor, variables

import vendor_layers as vl
from vendor_layers import ops
from vendor_layers.errors import BackendError

paddle_xpu = ranks.stand_in("paddle_xpu")
paddle_xpu_nn = ranks.stand_in("paddle_xpu_nn")
vendor = ranks.stand_in("paddle_xpu.layers.nn")
pytestmark = ranks.ON_EXACT_XPU


def reasons():
    return " ".join(fallback["reason"] for fallback in vl.explain().to_dict()["fallbacks"])


@contextlib.contextmanager
def without(module, name):
    with mock.patch.object(module, name, None), variables():
        yield


def runs_the_vendors_column_layer():
    x, weight, before = draw(4, 8), draw(8, 6), paddle_xpu.calls["ColumnSequenceParallelLinear"]
    layer = vl.ColumnSequenceParallelLinear(8, 6, gather_output=False)
    fill(layer.weight, weight)
    close(layer(tensor(share(x, 0))), share(x @ weight, 1))
    return paddle_xpu.calls["ColumnSequenceParallelLinear"] > before


def test_the_five_classes_are_the_vendors():
    sequence = vendor.sequence_parallel
    assert type(vl.Linear(4, 4)) is vendor.Linear
    assert isinstance(vl.ColumnParallelLinear(4, 4), vendor.ColumnParallelLinear)
    assert isinstance(vl.RowParallelLinear(4, 4, input_is_parallel=True), vendor.RowParallelLinear)
    assert issubclass(vl.RowSequenceParallelLinear, sequence.XPURowSequenceParallelLinear)
    assert runs_the_vendors_column_layer()


def test_either_spelling_serves_and_a_missing_class_costs_only_itself():
    sequence = vendor.sequence_parallel
    layer = sequence.XPUColumnSequenceParallelLinear
    with without(sequence, "XPUColumnSequenceParallelLinear"):
        assert not runs_the_vendors_column_layer()
        assert "has no usable ColumnSequenceParallelLinear" in reasons()
        assert vl.Linear is vendor.Linear
        with mock.patch.object(sequence, "ColumnSequenceParallelLinear", layer, create=True):
            vl.resolver.reset()
            assert runs_the_vendors_column_layer()


def test_a_library_that_does_not_load_costs_only_itself():
    def load(name):
        if name == "paddle_xpu_nn":
            raise OSError("libxpurt.so: cannot open shared object file")
        return __import__(name, fromlist=["_"])

    with mock.patch("importlib.import_module", load), variables():
        assert "Paddle's fused_rms_norm_ext" in str(vl.explain())
        assert "OSError: libxpurt.so" in str(vl.explain())
        assert runs_the_vendors_column_layer()


def test_an_empty_norm_extension_gives_paddles_kernel():
    x, weight, grad = draw(4, 2, 8), draw(8), draw(4, 2, 8, seed=1)
    y, gradients = reference.rms_norm(x, weight, 1e-6)
    with without(paddle_xpu_nn, "xpu_rms_norm"):
        inputs = tensor(x), tensor(weight)
        out = ops.rms_norm(*inputs)
        out.backward(tensor(grad))
        assert "has no usable xpu_rms_norm" in str(vl.explain())
    for actual, expected in zip(
        (out, *(t.grad for t in inputs)), (y, *gradients(grad)), strict=True
    ):
        close(actual, expected)


def test_a_keyword_that_the_vendor_cannot_honour_is_never_dropped():
    class Subclass(vl.ColumnParallelLinear):
        pass

    with variables():
        layer = vl.ColumnParallelLinear(4, 12, output_sizes=(8, 4))
        assert isinstance(layer, vl.ColumnParallelLinear)
        assert layer.output_sizes_per_partition == (4, 2)
        assert "takes only one part" in reasons()
        assert isinstance(Subclass(4, 12), vendor.ColumnParallelLinear)
        with pytest.raises(BackendError, match="takes only one part"):
            Subclass(4, 12, output_sizes=(8, 4))
