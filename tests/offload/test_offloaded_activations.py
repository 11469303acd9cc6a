"""Activations on the host. The emulator raises wherever a wait is missing."""

import numpy as np
import paddle
import pytest
from offload_support import ON_NPU, ON_XPU, assert_same, device_bytes, peak, reported
from paddle import nn
from paddle.distributed.fleet.utils import recompute

import vendor_layers as vl
from vendor_layers import mpu, offload
from vendor_layers.errors import UsageError
from vendor_layers.offload.transfers import Transfer
from vendor_layers.testing import emulator

ROWS, WIDTH = 128, 16
TENSOR_BYTES = 4 * ROWS * WIDTH


class Block(nn.Layer):
    def __init__(self, body):
        super().__init__()
        self.linear, self.body = nn.Linear(WIDTH, WIDTH), body

    def forward(self, x, *others):
        return self.body(self, x, *others)


def plain(block, x):
    return block.linear(x).tanh() * x


def views(block, x):
    """Of one block of memory: at an offset, strided, transposed and broadcast."""
    y = block.linear(x).tanh()
    halves = y[ROWS // 2 :] * y[: ROWS // 2]
    columns = (y[:, 1::2] * y[:, ::2]).tile([1, 2])
    return y @ (y.T @ y) * 0.01 + halves.tile([2, 1]) + columns * y[3:4].expand([ROWS, WIDTH])


class Product(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward([a, None], (b,))
        return a * b

    @staticmethod
    def backward(ctx, grad):
        (a, nothing), (b,) = ctx.saved_tensor()[0], ctx.saved_tensor()[1]
        assert nothing is None and not a.stop_gradient
        return grad * b, grad * a


def pylayer(block, x):
    y = block.linear(x).tanh()
    return Product.apply(y[:, ::2], y[:, 1::2]).tile([1, 2])


def ours(block, x):
    fused = paddle.concat([block.linear(x), x], -1)
    return vl.ops.swiglu(fused) + vl.ops.gelu(x)


def dropout(block, x):
    return nn.functional.dropout(nn.functional.relu_(block.linear(x)), 0.2)


def recomputes_a_part(block, x):
    return recompute(lambda y: y.tanh() * y, block.linear(x), use_reentrant=False).sin()


def checkpoints_a_part(block, x):
    return mpu.checkpoint(plain, block, x.sin())


def model(body=plain, is_offloaded=True, depth=3):
    paddle.seed(0)
    blocks = nn.Sequential(*(Block(body) for _ in range(depth)))
    if is_offloaded:
        offload.activations(blocks)
    return blocks


def batch(seed=0):
    values = np.random.default_rng(seed).standard_normal([ROWS, WIDTH], "float32")
    return paddle.to_tensor(values, stop_gradient=False)


def gradients(blocks, use):
    x = batch()
    use(blocks, x)
    return [tensor.grad.numpy() for tensor in (x, *blocks.parameters())]


def once(blocks, x):
    blocks(x).sum().backward()


def assert_unchanged(body, use=once, **options):
    wanted = gradients(model(body, False, **options), use)
    assert_same(gradients(model(body, **options), use), wanted)


@ON_NPU
@ON_XPU
@pytest.mark.parametrize(
    "body", [plain, views, pylayer, ours, dropout, recomputes_a_part, checkpoints_a_part]
)
def test_the_gradients_are_the_same(body):
    assert_unchanged(body)
    assert reported("activations") >= 2 * TENSOR_BYTES


def twice(blocks, x):
    (loss := blocks(x).sum()).backward(retain_graph=True)
    loss.backward()


def penalty(blocks, x):
    loss = blocks(x).sum()
    (slope,) = paddle.grad(loss, x, create_graph=True)
    (loss + (slope * slope).sum()).backward()


def two_in_flight(blocks, x):
    """As a pipeline's stage does."""
    losses = [blocks(x).sum(), blocks(x * 2).sum()]
    losses.pop(0).backward()
    losses.append(blocks(x * 3).sum())
    for loss in losses:
        loss.backward()


def with_passes_in_between(blocks, x):
    loss = blocks(x).sum()
    blocks(batch(1))  # whose graph is dropped
    with paddle.no_grad():
        blocks(batch(2))
    (loss + blocks[1](x).sum()).backward()


def in_bfloat16(blocks, x):
    with paddle.amp.auto_cast(dtype="bfloat16"):
        loss = blocks(x).astype("float32").sum()
    loss.backward()


@ON_NPU
@pytest.mark.parametrize(
    "use", [twice, penalty, two_in_flight, with_passes_in_between, in_bfloat16]
)
def test_any_order_of_passes(use):
    assert_unchanged(plain, use)


@ON_NPU
@pytest.mark.parametrize("through", [mpu.checkpoint, recompute])
@pytest.mark.parametrize("together", [1, 2])
def test_a_recomputed_layers_input_moves(through, together):
    def use(blocks, x):
        x = x * 1
        for start in range(0, 6, together):
            x = through(blocks[start : start + together], x)
        x.sum().backward()

    assert_unchanged(plain, use, depth=6)
    assert reported("activations") == (6 // together - 1) * TENSOR_BYTES


@ON_NPU
def test_under_other_hooks_nothing_moves_and_explain_says_so():
    def use(blocks, x):
        recompute(blocks, x, use_reentrant=False).sum().backward()

    assert_unchanged(plain, use)
    assert reported("activations") == 0 and "use_reentrant=False" in str(vl.explain())


@ON_NPU
def test_weights_and_what_every_layer_is_given_stay():
    def body(block, x, mask):
        return (x @ block.wide.weight.T @ block.wide.weight) * mask

    blocks, x, mask = model(body), batch(), batch(1).detach()
    for block in blocks:
        block.wide = nn.Linear(ROWS, WIDTH)
        x = block(x, mask)
    x.sum().backward()
    assert reported("activations") == 2 * (TENSOR_BYTES + 4 * ROWS * ROWS)


@ON_NPU
@pytest.mark.parametrize("changed", ["weight", "small", "large", "ours"])
def test_a_change_in_place_is_still_refused(changed):
    def body(block, x):
        y = (x[:2] if changed == "small" else x) * 2
        out = (vl.ops.gelu(y) if changed == "ours" else block.linear(y)).sum() + x
        with paddle.no_grad():
            (block.linear.weight if changed == "weight" else y).scale_(2)
        return out

    blocks = nn.Sequential(model(body, depth=1)[0], *model())
    with pytest.raises((UsageError, RuntimeError, OSError), match="changed in place"):
        once(blocks, batch())
    assert paddle.is_grad_enabled()


@ON_NPU
def test_a_layer_that_fails_leaves_no_hooks():
    with pytest.raises(ZeroDivisionError):
        model(lambda block, x: (x * x, 1 / 0))(batch())
    with paddle.autograd.saved_tensors_hooks(lambda x: x, lambda x: x):
        pass
    assert_unchanged(plain)


@ON_NPU
@pytest.mark.parametrize("body", [plain, pylayer, ours])
def test_nothing_stays_on_the_device_after_backward_or_a_dropped_graph(body):
    blocks, x = model(body), batch()
    once(blocks, x)
    before = device_bytes()
    (loss := blocks(x).sum()).backward()
    assert device_bytes() - before <= 256 and loss.grad_fn is not None
    blocks(x)
    assert device_bytes() - before <= 256


@ON_NPU
@ON_XPU
@pytest.mark.parametrize("body", [plain, ours])
def test_the_peak_falls_by_four_fifths_of_what_is_moved(body):
    peaks = []
    for is_offloaded in (False, True):
        blocks, x = model(body, is_offloaded, depth=12), batch()
        with peak() as found:
            once(blocks, x)
        peaks += found
    assert peaks[0] - peaks[1] >= 0.8 * reported("activations") > 11 * TENSOR_BYTES


@ON_NPU
def test_forward_never_waits_and_tensors_come_back_a_layer_early(monkeypatch):
    def body(block, x):
        y = plain(block, x)
        y.register_hook(lambda grad: events.append("layer"))
        return y

    def to_device(*arguments):
        events.append("fetch")
        return begin(*arguments)

    events, begin, blocks, x = [], Transfer.to_device, model(body, depth=4), batch()
    monkeypatch.setattr(Transfer, "to_device", to_device)
    once(blocks, x)
    events.clear()
    waits, loss = emulator.host_waits(), blocks(x).sum()
    assert emulator.host_waits() == waits
    loss.backward()
    assert events == ["layer", "fetch"] * 3 + ["layer"]


@ON_NPU
@pytest.mark.parametrize("careless", ["copy", "computation"])
def test_the_emulator_would_notice_a_missing_wait(careless, monkeypatch):
    def wait_event(stream, event):
        if (stream.stream_base.raw_stream == computing) != (careless == "computation"):
            wait(stream, event)

    blocks, x, wait = model(), batch(), paddle.device.Stream.wait_event
    computing = paddle.device.current_stream().stream_base.raw_stream
    with monkeypatch.context() as patch, pytest.raises(Exception, match="a wait is missing"):
        patch.setattr(paddle.device.Stream, "wait_event", wait_event)
        once(blocks, x)
    paddle.device.synchronize()


def test_wrong_arguments_are_refused():
    layer = nn.Linear(2, 2)
    for wrong, cause in [
        (layer, "not one Linear"),
        (None, "not one NoneType"),
        (layer.parameters(), "takes layers"),
        ([nn.LayerList([layer])], "never called"),
    ]:
        with pytest.raises(UsageError, match=cause):
            offload.activations(wrong)
