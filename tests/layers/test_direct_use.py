"""A model that computes with a split, quantised or adapted weight itself is right or refused."""

import copy
import cProfile
import sys

import paddle
import plain_models as plain
import pytest
from adapted_models import rounded
from paddle import nn
from support import close, draw, fill, whole

import vendor_layers as vl
from vendor_layers import lora, mpu
from vendor_layers.errors import UnsupportedError, UsageError

F = nn.functional
PLAIN_HEADS = {
    "matmul": lambda x, w: paddle.matmul(x, w, transpose_y=True),
    "transposed": lambda x, w: x @ w.T,
    "cast": lambda x, w: x @ paddle.cast(w, "float32").T,
    "scaled": lambda x, w: F.linear(x, (2 * w).t()),
    "normalised": lambda x, w: paddle.einsum("th,vh->tv", x, F.normalize(w)),
    "detached": lambda x, w: (x.unsqueeze(1) * w.detach()).sum(-1),
}
EACH_HEAD = pytest.mark.parametrize("head", PLAIN_HEADS.values(), ids=PLAIN_HEADS)


class Tied(nn.Layer):
    def __init__(self, head):
        super().__init__()
        paddle.seed(0)
        self.table, self.mix, self.head = nn.Embedding(10, 8), nn.Linear(8, 8), head

    def forward(self, ids):
        return self.logits(self.mix(self.table(ids)).tanh())

    def logits(self, x):
        return self.head(x, self.table.weight)


def ours(x, weight):
    return mpu.parallel_matmul(x, weight, True, False)


def run(model):
    return model(paddle.arange(4))


def split(model):
    return vl.parallelize(model, {"table": "embedding"})


def assert_refused(model, message):
    x = paddle.ones([2, 8])
    for call in (run, paddle.no_grad()(run), lambda model: model.logits(x)):
        with pytest.raises(UsageError, match=rf"computes with table\.weight itself.*{message}"):
            call(model)
    with pytest.raises(UsageError, match=message):
        x @ model.table.weight.astype("float64").T
    assert sys.getprofile() is None


@EACH_HEAD
@pytest.mark.ranks(3)
def test_a_plain_head_on_a_shard_is_refused(head):
    assert_refused(copy.deepcopy(split(Tied(head))), "a shard")


@EACH_HEAD
@pytest.mark.parametrize("kind", ["int8", "nf4", "bfloat16"])
def test_a_plain_head_on_codes_is_refused(head, kind):
    if kind == "bfloat16":
        with pytest.raises(UsageError, match="turned into bfloat16"):
            run(vl.quantize(Tied(head), kind))
    else:
        assert_refused(vl.quantize(Tied(head), kind), f"turned into {kind}")
    close(run(vl.quantize(Tied(head), kind, skip="table")), run(Tied(head)).numpy(), 0.3)


@EACH_HEAD
def test_an_embeddings_adapter_is_not_merged_into_a_plain_head(head):
    model = lora.attach(Tied(head), ["table"])
    fill(model.table.lora_A, draw(10, 8))
    unused, before = copy.deepcopy(model), run(model).numpy()
    with pytest.raises(UnsupportedError, match="also the output head"):
        lora.merge(model)
    close(run(model), before, 0)
    assert_refused(lora.merge(unused), "which the head did not have")


def test_a_product_that_passes_an_adapter_by_is_refused():
    model = Tied(lambda x, _: F.linear(x, model.mix.weight))
    lora.attach(model, ["mix"])
    with pytest.raises(UsageError, match=r"mix\.weight itself.*leave out the adapter.*direct_use"):
        run(model)
    close(
        run(lora.merge(model)),
        model.mix(model.table(paddle.arange(4))).tanh().numpy() @ whole(model.mix.weight),
    )


def test_a_function_of_the_layer_is_not_its_forward():
    def head(table, x):  # as a pipeline's SharedLayerDesc takes one
        return paddle.matmul(x, paddle.cast(table.weight, x.dtype), transpose_y=True)

    model = Tied(None)
    model.logits = lambda x: head(model.table, x)
    with pytest.raises(UsageError, match="turned into int8"):
        run(vl.quantize(model, "int8"))


def marked_copy(x, weight):
    doubled = 2 * weight
    mpu.copy_tensor_model_parallel_attributes(doubled, weight)
    return ours(x, doubled)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("head", "like"), [(ours, "matmul"), (marked_copy, "scaled")])
def test_code_that_knows_of_the_split_keeps_logits_and_gradients(head, like):
    model, dense = split(Tied(head)), Tied(PLAIN_HEADS[like])
    for _ in range(2):
        close(out := run(model), (expected := run(dense)).numpy())
        (out.square().sum() + expected.square().sum()).backward()
    close(whole(model.table.weight, model.table.weight.grad), dense.table.weight.grad.numpy())


@pytest.mark.ranks(3)
def test_our_head_does_not_excuse_another_use():
    model = plain.split(tied=True)
    plain.logits(model)
    model.blocks[0].register_forward_post_hook(lambda _, x, out: out + model.embed.weight.mean())
    with pytest.raises(UsageError, match=r"computes with embed\.weight itself"):
        plain.logits(model)
    plan = plain.plan()
    del plan["head"]
    with pytest.raises(UsageError, match=r"computes with head\.weight itself"):
        plain.logits(vl.parallelize(plain.build(), plan))


@pytest.mark.ranks(3)
def test_describing_logging_and_setting_a_weight_are_no_use():
    class Curious(Tied):
        def logits(self, x):
            weight = self.table.weight
            if weight is not None and getattr(self.table, "weight", None) is not None:
                x = x.astype(weight.dtype)[:, : self.table.weight.shape[1]]
            return x

    model = split(Curious(None))
    model.table.weight.set_value(model.table.weight * 1)
    close(run(model), run(Curious(None)).numpy())


def test_the_dtype_of_codes_is_refused_and_a_cast_of_bfloat16_is_right():
    model = Tied(None)
    model.logits = lambda x: x.astype(model.table.weight.dtype)
    with pytest.raises(UsageError, match="turned into int8"):
        run(vl.quantize(model, "int8"))
    other = Tied(None)
    table = rounded(other.table.weight.numpy(), "bfloat16")
    other.logits = lambda x: other.table.weight.astype("float32")
    close(run(vl.quantize(other, "bfloat16")), table, 0)


def test_a_reference_that_cannot_be_watched_is_refused_before_any_change():
    model = Tied(None)
    weight = model.table.weight
    for model.head in (lambda x, _: x @ weight.T, [weight]):
        with pytest.raises(
            UsageError, match="head keeps its own reference to a parameter of table"
        ):
            vl.quantize(model, "int8")
    assert weight.dtype == paddle.float32
    with pytest.raises(UnsupportedError, match="also the output head"):
        lora.merge(lora.attach(model, ["table"]))


def test_under_to_static():
    model = vl.quantize(Tied(ours), "int8")
    expected = run(copy.deepcopy(model)).numpy()
    close(run(paddle.jit.to_static(model, full_graph=False)), expected)
    model = vl.quantize(Tied(PLAIN_HEADS["cast"]), "int8")
    with pytest.raises(UsageError, match="turned into int8"):
        run(paddle.jit.to_static(model, full_graph=False))


def test_a_forward_that_ends_all_profiling_does_not_end_the_check():
    run(vl.quantize(Tied(lambda x, weight: sys.setprofile(None)), "int8"))  # as Replay does
    assert_refused(vl.quantize(Tied(PLAIN_HEADS["cast"]), "int8"), "turned into int8")


def test_a_profiler_goes_on():
    model = vl.quantize(Tied(ours), "int8")
    with cProfile.Profile() as profile:
        run(model)
        draw(1)
    assert any(getattr(entry.code, "co_name", "") == "draw" for entry in profile.getstats())


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x @ self.weight.T / 2 + self.bias,
        lambda self, x: x @ F.normalize(self.weight).T + self.bias,
        lambda self, x: 30 * paddle.tanh((x @ self.weight.T + self.bias) / 30),
        lambda self, x: F.dropout(x, training=self.training) @ self.weight.T + self.bias,
        lambda self, x: x @ self.weight.detach().T + self.bias,
        lambda self, x: x @ self.weight.T,
    ],
    ids=["scaled", "normalised", "capped", "dropout", "detached", "no bias"],
)
def test_the_style_head_replaces_only_a_plain_product(forward):
    model = plain.build()
    model.head.__class__ = type("Own", (plain.TiedHead,), {"forward": forward})
    with pytest.raises(UsageError, match=r"does not fit head.*computes more than a product"):
        vl.parallelize(model, plain.plan())
