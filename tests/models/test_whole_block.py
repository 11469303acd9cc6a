"""A block that the backend runs whole gives what its layers do, and steps aside for them."""

import copy
import dataclasses

import numpy as np
import paddle
import pytest
from onednn_stand_in import StandInOneDnn
from paddle.distributed.fleet.utils import recompute
from support import variables
from tiny_models import PLAIN, filled, rows

import vendor_layers as vl
from vendor_layers import lora, models
from vendor_layers.backends.cpu import CpuBackend, libraries
from vendor_layers.resolver import resolve

LLAMA = dataclasses.replace(PLAIN, qkv_bias=False)
OTHER = dataclasses.replace(
    LLAMA, intermediate_size=31, windows=(3, None, 5), rope=models.Rope(9.0, interleaved=True)
)
IDS, LABELS, SEGMENTS = rows(3, 13)


def hook_every_block(model):
    return [b.mlp.register_forward_pre_hook(lambda *_: None) for b in model.model.layers]


def counted(operation, function, *arguments):
    before = resolve().calls[operation]
    return function(*arguments), resolve().calls[operation] - before


def passes(model, count=1, **options):
    """The last loss, and the gradients of them all."""
    for _ in range(count):
        (loss := model(IDS, LABELS, **options)).backward()
    return [loss.numpy(), *(p.grad.numpy() for p in model.parameters() if not p.stop_gradient)]


def assert_same(found, expected):
    for actual, wanted in zip(found, expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


@pytest.mark.parametrize("config", [LLAMA, OTHER])
@pytest.mark.parametrize("habit", ["plain", "packed", "accumulated", "frozen", "gradient hook"])
def test_the_numbers_are_those_of_the_layers(config, habit):
    found, count = [], 1 + (habit in ("accumulated", "gradient hook"))
    options = {"segment_ids": SEGMENTS} if habit == "packed" else {}
    for is_whole in (True, False):
        model = filled(config)
        for place, parameter in enumerate(model.parameters()):
            parameter.stop_gradient = habit == "frozen" and place % 5 < 3
            if habit == "gradient hook":
                parameter.register_hook(lambda grad: grad * 2)
        if not is_whole:
            hook_every_block(model)
        before = resolve().calls.copy()
        found.append(passes(model, count, **options))
        calls = resolve().calls - before
        assert calls["transformer_block"] == 3 * count * is_whole
        assert is_whole or "has an adapter, a hook or code of its own" in str(vl.explain())
        assert (calls["accumulate_weight_gradient"] >= 12) == (habit == "accumulated")
    assert_same(*found)


def test_paddle_grad_leaves_the_gradients_alone():
    model = filled(LLAMA)
    weight, before = model.model.layers[1].mlp.down_proj.weight, passes(model)
    np.testing.assert_array_equal(paddle.grad(model(IDS, LABELS), weight)[0], weight.grad)
    assert_same([p.grad.numpy() for p in model.parameters()], before[1:])


def test_a_weight_that_has_changed_since_forward_is_refused():
    model = filled(LLAMA)
    loss = model(IDS, LABELS)
    with paddle.no_grad():
        model.model.layers[1].self_attn.o_proj.weight.scale_(2.0)
    with pytest.raises(Exception, match="changed in place"):
        loss.backward()


@pytest.mark.parametrize("part", ["mlp", "input_layernorm", "the last norm"])
def test_a_weight_that_has_been_cast_since_forward_is_refused(part):
    model = filled(LLAMA)
    loss = model(IDS, LABELS)
    getattr(model.model.layers[1], part, model.model.norm).to(dtype="float16")
    with pytest.raises(Exception, match="since forward"):
        loss.backward()


def test_whatever_changes_a_layer_takes_effect_at_once(monkeypatch):
    model = filled(LLAMA)
    block, first = model.model.layers[1], model(IDS).numpy()

    def check(blocks):
        logits, calls = counted("transformer_block", model, IDS)
        assert calls == blocks and np.array_equal(logits.numpy(), first) == (blocks == 3)

    hook = block.input_layernorm.register_forward_post_hook(lambda layer, x, out: out * 2)
    check(2)
    hook.remove()
    check(3)
    norm, down, call = block.post_attention_layernorm, block.mlp.down_proj, paddle.nn.Layer.__call__

    def skipping_the_mlp(layer, *arguments, **options):
        return arguments[0] if layer is block.mlp else call(layer, *arguments, **options)

    for owner, name, value, blocks in (
        (type(block.mlp), "forward", lambda self, x: x, 0),
        (type(norm), "add", lambda self, x, y: (x, y), 0),
        (paddle.nn.Layer, "__call__", skipping_the_mlp, 0),
        (vl.ops, "swiglu", lambda x: x[:, :7] * 1, 0),
        (vars(norm), "add", lambda x, y: (x, y), 2),
        (vars(block), "mlp", lambda x: x, 2),
        (vars(down), "weight", down.weight * 2, 2),
    ):
        with monkeypatch.context() as patch:
            (patch.setitem if isinstance(owner, dict) else patch.setattr)(owner, name, value)
            check(blocks)
        check(3)
    with vl.profile():
        assert counted("transformer_block", model, IDS)[1] == 0
    assert counted("transformer_block", copy.deepcopy(model), IDS)[1] == 3
    lora.attach(model, ["o_proj"], rank=2)
    assert counted("transformer_block", model, IDS)[1] == 0


@pytest.mark.parametrize("how", ["ours", "reentrant", "not reentrant"])
def test_a_hook_may_go_between_forward_and_recompute(how):
    model, x = filled(LLAMA), paddle.ones([], "float32")
    expected, x.stop_gradient = passes(filled(LLAMA)), False
    hooks = hook_every_block(model)

    def function(factor):
        return (model(IDS, LABELS) * factor).reshape([1])

    if how == "ours":
        loss = vl.mpu.checkpoint(function, x)
    else:
        loss = recompute(function, x, use_reentrant=how == "reentrant", preserve_rng_state=False)
    for hook in hooks:
        hook.remove()
    loss.backward()
    for parameter, wanted in zip(model.parameters(), expected[1:], strict=True):
        np.testing.assert_allclose(parameter.grad.numpy(), wanted, atol=1e-6)


def test_a_nan_does_not_reach_earlier_tokens():
    model, ids = filled(LLAMA), np.where(np.arange(13) == 9, 28, IDS % 28)
    expected, table = model(ids).numpy(), model.model.embed_tokens.weight
    table.set_value(np.where(np.arange(29)[:, None] == 28, np.float32("nan"), table.numpy()))
    logits = model(ids).numpy()
    assert np.isnan(logits[:, 9:]).all()
    np.testing.assert_allclose(logits[:, :9], expected[:, :9], atol=1e-5)


def test_a_subclass_with_a_kernel_of_its_own_is_not_passed_by():
    class Own(CpuBackend):
        def rotary_mul(self, x, cos, sin, mode):
            return super().rotary_mul(x, cos, sin, mode)

    (backend := Own()).probe(vl.backend.Device("cpu"))
    assert backend.implementation("rotary_mul")
    assert backend.implementation("rotary_attention") is None
    assert backend.implementation("transformer_block") is None


def test_in_bfloat16_it_accumulates_what_the_layers_do(monkeypatch):
    monkeypatch.setattr(libraries, "load_onednn", StandInOneDnn)
    with variables(), vl.matmul_precision("bfloat16"):
        whole, layered = filled(OTHER), filled(OTHER)
        hook_every_block(layered)
        found, expected = passes(whole, 2), passes(layered, 2)
        assert resolve().calls["transformer_block"] == 6
    for actual, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=np.abs(wanted).max() / 100)
