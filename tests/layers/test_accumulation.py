"""A linear layer adds its weight's gradient in place, wherever no one can tell the difference."""

import contextlib
import copy
from unittest import mock

import meshes
import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import mix_precision_utils, recompute
from paddle.distributed.sharding import group_sharded_parallel
from support import close, draw, fill, share, tensor, variables, whole

import vendor_layers as vl
from vendor_layers import mpu, patching
from vendor_layers.resolver import resolve
from vendor_layers.training.gradients import gradient_of

UP, DOWN = draw(6, 10) / 2, draw(10, 6) / 2


@contextlib.contextmanager
def additions(count):
    """The backend adds so many products in place during the block, and nothing falls back."""
    calls, fallbacks = resolve().calls, resolve().fallbacks.counts
    before, earlier = calls["accumulate_weight_gradient"], fallbacks.copy()
    yield
    assert calls["accumulate_weight_gradient"] - before == count
    assert not [key for key in fallbacks - earlier if key[0] == "accumulate_weight_gradient"]


def reasons():
    return " ".join(row["reason"] for row in vl.explain().to_dict()["methods"])


def batch(seed):
    return draw(5, 2, 6, seed=seed), draw(5, 2, 6, seed=100 + seed)


def dense(*seeds):
    """The gradients of both weights, summed over these batches."""
    x, grad = (np.concatenate(a).reshape(-1, 6) for a in zip(*map(batch, seeds), strict=True))
    hidden = np.tanh(x @ UP)
    return x.T @ (grad @ DOWN.T * (1 - hidden**2)), hidden.T @ grad


class Mlp(nn.Layer):
    def __init__(self, kind=""):
        super().__init__()
        self.cut = (lambda values: share(values, 0)) if "Sequence" in kind else np.asarray
        if kind:
            self.up = getattr(vl, f"Column{kind}Linear")(6, 10, None, False, False)
            self.down = getattr(vl, f"Row{kind}Linear")(10, 6, None, False, True)
        else:
            self.up, self.down = vl.Linear(6, 10, None, False), vl.Linear(10, 6, None, False)
        fill(self.up.weight, UP)
        fill(self.down.weight, DOWN)

    def forward(self, x):
        return self.down(paddle.tanh(self.up(x).astype("float32")).astype(x.dtype))

    def loss(self, seed, call=None):
        x, grad = (tensor(self.cut(values)) for values in batch(seed))
        return ((call or self)(x).astype("float32") * grad).sum()

    def run(self, *seeds, call=None):
        for seed in seeds:
            self.loss(seed, call).backward()

    def check(self, wanted, tolerance=1e-5):
        for layer, values in zip((self.up, self.down), wanted, strict=True):
            found = gradient_of(layer.weight).astype("float32")
            close(whole(layer.weight, found), values, tolerance)


@pytest.fixture
def model():
    with variables():
        yield Mlp()


def test_micro_batches_and_a_clearing_to_zeros(model):
    with additions(4):
        model.run(0, 1, 2)
    model.check(dense(0, 1, 2))
    address = model.up.weight.grad.data_ptr()
    model.clear_gradients()
    with additions(4):
        model.run(3, 4)
    model.check(dense(3, 4))
    assert model.up.weight.grad.data_ptr() == address


@pytest.mark.parametrize("shape", [(3, 5, 7), (700, 96, 2), (1100, 64, 200), (40, 1, 9)])
def test_a_gradient_of_zeros_gives_the_bits_that_none_does(shape):
    """So a resumed run goes on as one that was never stopped."""
    rows, *sizes = shape
    layer, x, grad = vl.Linear(*sizes), tensor(draw(rows, sizes[0])), tensor(draw(rows, sizes[1]))
    layer(x).backward(grad)
    first = layer.weight.grad.numpy()
    layer.clear_gradients()
    with additions(1):
        layer(x).backward(grad)
    np.testing.assert_array_equal(layer.weight.grad.numpy(), first)


def test_paddle_grad_leaves_the_gradient_alone(model):
    model.run(0)
    with additions(0):
        for call in (None, lambda x: model(x) + 0):
            (found,) = paddle.grad(model.loss(1, call), [model.up.weight])
            close(found, dense(1)[0])
    (found,) = paddle.grad(model.loss(2, lambda x: mpu.checkpoint(model, x)), [model.down.weight])
    close(found, dense(2)[1])
    model.check(dense(0))


def test_paddle_grad_inside_backward(model):
    model.run(0)
    inner, outer, found = model.loss(1), model.loss(2), []
    outer.register_hook(lambda _: found.extend(paddle.grad(inner, [model.up.weight])))
    with additions(2):
        outer.backward()
    close(found[0], dense(1)[0])
    model.check(dense(0, 2))


def test_without_our_patches_paddle_adds(model):
    model.run(0)
    patching.installed()["gradient accumulation"].undo()
    with additions(0):
        close(paddle.grad(model.loss(1), [model.up.weight])[0], dense(1)[0])
        model.run(2)
    model.check(dense(0, 2))


@pytest.mark.parametrize("earlier", [0, 2])
def test_a_hook_sees_and_changes_each_gradient(model, earlier):
    model.run(*range(earlier))
    model.clear_gradients()
    loss = model.loss(0)
    model.up.weight.register_hook(lambda grad: grad * 3)
    loss.backward()
    with additions(1):
        model.run(1)
    model.check([3 * dense(0, 1)[0], dense(0, 1)[1]])
    assert "a hook on the weight" in reasons()
    twin = copy.deepcopy(model)  # which has no hooks
    with additions(2):
        twin.run(0, 1)
    twin.check(dense(0, 1))


@pytest.mark.parametrize("call", [mpu.checkpoint, recompute, "not reentrant"])
def test_recomputation(model, call):
    options = {} if call is mpu.checkpoint else {"preserve_rng_state": False}
    if isinstance(call, str):
        call, options = recompute, options | {"use_reentrant": False}
    with additions(2):
        model.run(0, 1, call=lambda x: call(model, x, **options))
    model.check(dense(0, 1))


@pytest.mark.parametrize("sparse", [False, True])
def test_a_table_that_two_heads_share(sparse):
    with variables():
        table, ids = nn.Embedding(10, 6, sparse=sparse), np.array([1, 4, 4, 9])
        fill(table.weight, DOWN)
        grad, lookup = draw(4, 10), np.eye(10)[ids]
        table(paddle.to_tensor(ids)).sum().backward()
        wanted = lookup.T @ np.ones([4, 6])
        for count in (2 * (not sparse), 2, 2):
            x = table(paddle.to_tensor(ids))
            heads = [mpu.parallel_matmul(x, table.weight, transpose_y=True) for _ in range(2)]
            with additions(count):
                (heads[0] + heads[1]).backward(tensor(grad))
            wanted = wanted + 2 * (grad.T @ lookup @ DOWN + lookup.T @ grad @ DOWN)
            close(table.weight.grad, wanted)
            if count:
                table.clear_gradients()
                wanted = 0


def test_a_weight_that_is_computed_or_cast_is_left_to_paddle(model):
    x, weight = batch(0)[0].reshape(-1, 6), model.up.weight
    with additions(0):
        for _ in range(2):
            mpu.parallel_matmul(tensor(x), 2 * weight, transpose_y=False).sum().backward()
        close(weight.grad, 4 * x.T @ np.ones([10, 10]))
        model.clear_gradients(False)
        model.to(dtype="float16")
        model.run(0, 1, call=lambda x: model(x.astype("float16")))
    model.check(dense(0, 1), 5e-3)


def test_a_record_changes_no_bit(model, tmp_path):
    twin = copy.deepcopy(model)
    twin.run(0, 1)
    with vl.record(tmp_path), additions(2):
        model.run(0, 1)
        paddle.optimizer.SGD(0.0, model.parameters()).step()
    np.testing.assert_array_equal(model.up.weight.grad.numpy(), twin.up.weight.grad.numpy())


@meshes.TWO
@meshes.NPU
def test_on_tensor_ranks():
    meshes.use_mesh(tensor=2)
    for kind in ("Parallel", "SequenceParallel"):
        model = Mlp(kind)
        with additions(4):
            model.run(0, 1, 2)
        with additions(0):
            paddle.grad(model.loss(3), model.parameters())
        model.check(dense(0, 1, 2))

    # A hook on one rank must not make that rank's copy of a weight round otherwise.
    model = Mlp()
    if meshes.ME == 0:
        model.up.weight.register_hook(lambda grad: None)
    with additions(0):
        model.run(0, 1)
    model.check(dense(0, 1))

    class Doubling(mix_precision_utils.MixPrecisionLayer):
        def _update_main_grad_hook(self, param):
            add = super()._update_main_grad_hook(param)
            return lambda grad: add(grad.scale_(2))

    for wrap, count, factor in ((mix_precision_utils.MixPrecisionLayer, 4, 1), (Doubling, 0, 2)):
        wrap(model := Mlp("Parallel"))
        with additions(count):
            model.run(0, 1)
        assert model.up.weight.grad is None
        model.check([factor * values for values in dense(0, 1)])


@meshes.NPU
def test_under_auto_cast_and_offloading():
    meshes.use_mesh(tensor=2)
    model = Mlp("Parallel")
    vl.offload.activations([model.up, model.down])
    with additions(2):
        model.run(0, 1)
    model.check(dense(0, 1))

    def cast(x):
        with paddle.amp.auto_cast(dtype="float16"):
            return model(x.astype(model.up.weight.dtype))

    with additions(0):  # the layer multiplies by a copy of its weight
        model.run(2, call=cast)
    model.check(dense(0, 1, 2), 5e-3)
    for has_main_grad, is_quick, count in ((False, False, 2), (True, True, 4), (True, False, 0)):
        (model := Mlp("Parallel")).to(dtype="float16")
        if has_main_grad:
            mix_precision_utils.MixPrecisionLayer(model)
        with mock.patch.object(resolve().backend, "accumulates_wider", is_quick), additions(count):
            model.run(0, 1, call=cast)
        model.check(dense(0, 1), 5e-3)
    model = Mlp("Parallel")
    with vl.matmul_precision("bfloat16"), additions(2):
        model.run(0, 1)
    model.check(dense(0, 1), 3e-2)


def own_seeds(*turns):
    return [2 * turn + meshes.ME for turn in turns]


@meshes.TWO
@meshes.NPU
@pytest.mark.parametrize("axis", ["data", "context"])
@pytest.mark.parametrize("has_main_grad", [False, True])
def test_more_batches_after_the_ranks_have_reduced(axis, has_main_grad):
    meshes.use_mesh(tensor=1, context=1 + (axis == "context"))
    model, factor = Mlp("Parallel"), 0.5 if axis == "data" else 1
    if has_main_grad:
        mix_precision_utils.MixPrecisionLayer(model)
    reducer = mpu.GradientReducer(model)
    # At degree 1, an accelerator's layer is Paddle's own operator.
    with additions(0 if resolve().device != "cpu" else 4 + 2 * has_main_grad):
        for turn in range(3):
            model.run(*own_seeds(turn))
            reducer.finish()
            model.check([factor * values for values in dense(*range(2 * turn + 2))])


@meshes.TWO
@pytest.mark.parametrize("searches", [False, True])
def test_paddles_data_parallel(searches):
    meshes.use_mesh(tensor=1)
    model = Mlp()
    wrapped = paddle.DataParallel(model, find_unused_parameters=searches)
    with additions(4):
        with wrapped.no_sync():
            model.run(*own_seeds(0), call=wrapped)
        model.run(*own_seeds(1, 2), call=wrapped)
    model.check([values / 2 for values in dense(*range(6))])


@meshes.TWO
@pytest.mark.parametrize(("level", "count"), [("os", 2), ("os_g", 0), ("p_g_os", 0)])
def test_sharding(level, count):
    """From the second level on, backward begins with no gradient of this rank's own."""
    meshes.use_mesh(tensor=1, sharding=2)
    model = Mlp()
    optimizer = paddle.optimizer.SGD(1.0, model.parameters())
    wrapped, optimizer, _ = group_sharded_parallel(model, optimizer, level, segment_size=1)
    with additions(count):
        model.run(*own_seeds(0, 1), call=wrapped)
    optimizer.step()
    up, down = (w - grad / 2 for w, grad in zip((UP, DOWN), dense(*range(4)), strict=True))
    close(wrapped(tensor(x := batch(0)[0])), np.tanh(x @ up) @ down, 1e-4)


@meshes.TWO
@meshes.NPU
@pytest.mark.parametrize("leading", [(), (3,), (2, 1, 3), (2, 0)])
def test_inputs_of_any_shape_and_a_split_table(leading):
    meshes.use_mesh(tensor=2)
    layer, table = vl.ColumnParallelLinear(6, 10, has_bias=True), vl.VocabParallelEmbedding(10, 6)
    x, grad = draw(*leading, 6), draw(*leading, 10)
    with additions(2 * (0 not in leading)):
        for _ in range(2):
            logits = mpu.parallel_matmul(tensor(x), table.weight, tensor_parallel_output=False)
            (layer(tensor(x)) + logits).backward(tensor(grad))
    wanted = 2 * x.reshape(-1, 6).T @ grad.reshape(-1, 10)
    close(whole(layer.weight, layer.weight.grad), wanted)
    close(whole(table.weight, table.weight.grad), wanted.T)
    close(whole(layer.bias, layer.bias.grad), 2 * grad.reshape(-1, 10).sum(0))


@pytest.mark.parametrize("passes", [2, 3])
def test_a_hook_after_detach_sees_its_gradient(passes):
    layer, x, seen = vl.Linear(4, 3), paddle.ones([2, 4]), []
    for _ in range(passes):
        layer(x).sum().backward()
    layer.weight.detach_().stop_gradient = False
    layer(x).sum().backward()
    layer.weight.register_hook(lambda grad: seen.append(grad.numpy()))
    layer(x).sum().backward()
    np.testing.assert_array_equal(seen, np.full([1, 4, 3], 2))
