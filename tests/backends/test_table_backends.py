"""Cambricon, Tecorigin and Enflame on the emulator: what the kit does not look at."""

import numpy as np
import paddle
import pytest
from support import close, draw, reference, tensor, variables

import vendor_layers as vl
from vendor_layers import models, mpu, ops
from vendor_layers.errors import UnsupportedError
from vendor_layers.tensors import substitutes
from vendor_layers.testing import emulator

ROPES = {
    "mlu": "fused_rope",
    "sdaa": "custom_fused_rotary_position_embedding",
    "gcu": "fused_rotary_embedding_gcu",
}


@pytest.mark.ranks(2, emulate="mlu")
@pytest.mark.ranks(2, emulate="sdaa")
@pytest.mark.ranks(2, emulate="gcu")
def test_the_vendors_rotary_runs_and_leaves_its_inputs_as_they_were():
    device = vl.get_env_device()
    for heads in (3, 4):
        arrays = draw(2, 5, heads, 128), *draw(2, 1, 5, 1, 128)
        given, (y, gradients) = (
            [tensor(a, False) for a in arrays],
            reference.rotary_mul(*arrays, "half"),
        )
        with variables():
            before = emulator.calls[ROPES[device]]
            close(ops.rotary_mul(*given), y)
            assert (vl.explain().backend, emulator.calls[ROPES[device]]) == (device, before + 1)
            np.testing.assert_equal([x.numpy() for x in given], list(arrays))
            given[0].stop_gradient = False
            out = ops.rotary_mul(*given)
            if device != "gcu":
                out.backward(tensor(y))
                close(given[0].grad, gradients(y)[0])
            assert ("has no gradient" in str(vl.explain())) == (device == "gcu")
            assert emulator.calls[ROPES[device]] == before + 1 + (device != "gcu")
            with paddle.no_grad(), paddle.amp.auto_cast(level="O2"):
                close(ops.rotary_mul(*given), y)


@pytest.mark.ranks(2, emulate="gcu")
def test_a_padded_query_never_sees_later_keys():
    zeros = paddle.zeros([1, 4, 1, 16], "float16")
    value = zeros + paddle.to_tensor([1, 1, 100, 100], "float16").reshape([4, 1, 1])
    padding = paddle.to_tensor([[[[-65504, -65504, 0, 0]]]], "float16")
    with variables(VENDOR_LAYERS_STRICT="1"):
        out = ops.attention(zeros, zeros, value, causal=True, mask=padding)
    assert out.numpy()[0, :, 0, 0].tolist() == [1, 1, 100, 100]


@pytest.mark.ranks(1, emulate="gcu")
def test_a_gcu_refuses_to_train_and_decodes():
    with variables(VENDOR_LAYERS_STRICT="0"):
        model, ids = models.CausalLM(models.Config(16, 32, 32, 1, 2)), paddle.to_tensor([[1, 2, 3]])
        for train in (lambda: mpu.GradientReducer(model), model(ids, ids).backward):
            with pytest.raises(UnsupportedError, match=r"gcu cannot train: .*matmul_grad"):
                train()
        assert all(parameter.grad is None for parameter in model.parameters())
        assert "cannot train" in str(vl.explain())
    with variables():
        ((first, second),) = model.generate([[1, 2]], 2, temperature=0)
        assert model([[1, 2, first]]).numpy()[0, 1:].argmax(1).tolist() == [first, second]
        assert not lacking_kernels()


def lacking_kernels():
    return {f["subject"] for f in vl.explain().to_dict()["fallbacks"] if " in " in f["subject"]}


@pytest.mark.ranks(1, emulate="mlu")
@pytest.mark.ranks(1, emulate="sdaa")
@pytest.mark.parametrize("experts", [0, 4])
def test_training_leaves_the_device_only_to_sort_expert_ids(experts):
    with variables():
        model = models.CausalLM(models.Config(16, 32, 32, 1, 2, num_experts=experts))
        optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
        reducer, ids = mpu.GradientReducer(model), paddle.to_tensor([[1, 2, 3]])
        for _ in range(2):
            (model(ids, ids) + model(ids, ids)).backward()
            reducer.step(optimizer, max_norm=1.0)
        assert lacking_kernels() == ({"argsort in int64"} if experts else set())


@pytest.mark.ranks(1, emulate="mlu")
@pytest.mark.ranks(1, emulate="sdaa")
def test_the_loss_and_its_second_gradient_are_right_without_take_along_axis():
    logits, target = draw(5, 7), np.array([6, 0, -100, 3, 3])
    y, gradients = reference.cross_entropy(logits, target, 0.0, -100)
    with variables():
        x = tensor(logits)
        loss = mpu.vocab_parallel_cross_entropy(x, paddle.to_tensor(target))
        loss.backward(tensor(y))
        assert not lacking_kernels()
        close(loss, y)
        close(x.grad, gradients(y)[0])
        positive = tensor([0.5, 2.0])
        (slope,) = paddle.grad(substitutes.log(positive).sum(), positive, create_graph=True)
        close(paddle.grad(slope.sum(), positive)[0], np.array([-4, -0.25]))


@pytest.mark.ranks(1, emulate="mlu")
def test_bfloat16_on_an_mlu_is_refused_or_listed():
    with variables():
        layer, x = vl.ColumnParallelLinear(8, 8), tensor(draw(5, 8))
        with vl.matmul_precision("bfloat16"):
            close(layer(x), draw(5, 8) @ layer.weight.numpy())
        assert "no bfloat16 matmul" in str(vl.explain()) and not lacking_kernels()
        with pytest.raises(UnsupportedError, match="cannot compute in bfloat16"):
            vl.quantize(paddle.nn.Sequential(layer), "bfloat16")
        with pytest.raises(UnsupportedError, match="cannot compute in bfloat16"):
            vl.VocabParallelEmbedding(4, 4).to(dtype="bfloat16")(paddle.arange(4))
        layer.to(dtype="bfloat16")
        x, ids = x.astype("bfloat16"), paddle.arange(5)
        for call in (lambda: layer(x), lambda: mpu.linear_cross_entropy(x, layer.weight, ids)):
            with pytest.raises(UnsupportedError, match=r"cannot compute in bfloat16.*Use float16"):
                call()
