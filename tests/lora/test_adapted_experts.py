"""Quantised and adapted experts, against float64 weights that are rounded and merged by hand."""

import copy
import pickle
from contextlib import nullcontext

import numpy as np
import paddle
import pytest
from adapted_models import rounded
from axes import assert_close, calls, cut, draw, leaf
from dense_experts import dense
from meshes import FOUR, ME, NPU, THREE, TWO, WORLD, use_mesh

import vendor_layers as vl
from vendor_layers import checkpoint, lora, mpu
from vendor_layers.checkpoint.live.model import tensors_of
from vendor_layers.errors import CheckpointError, UsageError
from vendor_layers.mesh.collectives import take_shards
from vendor_layers.paddle_internals.lazy import lazily

HIDDEN, INNER, SHARED, SCALE = 11, 7, 5, 1.5  # so that NF4's blocks span rows, and ranks
TARGETS = ["gate_proj", "up_proj", "down_proj", "gate", "shared_expert_gate"]
X, GRAD = draw(9, HIDDEN), draw(9, HIDDEN, seed=1)


def build(count):
    return vl.MixtureOfExperts(
        HIDDEN, INNER, count, shared_intermediate_size=SHARED, gate_shared=True
    )


def drawn(layer, adapters):
    """Whole values for its factors, or for its other parameters."""
    return {
        local.name: (draw(*local.shard.layout.shape, seed=seed) / 3).astype("float32")
        for seed, local in enumerate(tensors_of(layer))
        if ("lora_" in local.name) == adapters
    }


def in_kind(weight, kind):
    if weight.ndim == 3:
        return np.stack([in_kind(matrix, kind) for matrix in weight])
    return rounded(weight.T.copy(), kind).T


def reference(weights, factors, kind):
    """The output, and the gradients of the input and the factors."""
    device = paddle.get_device()
    paddle.set_device("cpu")
    x, own = leaf(X, "float64"), {name: leaf(values, "float64") for name, values in factors.items()}

    def change(layer, ending=""):
        return SCALE * own[f"{layer}.lora_A{ending}"] @ own[f"{layer}.lora_B{ending}"]

    merged = {
        name: leaf(in_kind(values, kind) if kind and "_proj" in name else values, "float64")
        for name, values in weights.items()
    }
    parts = [change("shared_expert.gate_up_proj", f"_{part}_proj") for part in ("gate", "up")]
    changes = {f"experts.{n}": change("experts", f"_{n}") for n in ("gate_up_proj", "down_proj")}
    changes |= {f"{name}.weight": change(name).t() for name in ("gate", "shared_expert_gate")}
    changes["shared_expert.gate_up_proj.weight"] = paddle.concat(parts, 1)
    changes["shared_expert.down_proj.weight"] = change("shared_expert.down_proj")
    out = dense(x, {name: weight + changes[name] for name, weight in merged.items()}, 2)[0]
    (out * paddle.to_tensor(GRAD)).sum().backward()
    found = out.numpy(), x.grad.numpy(), {name: f.grad.numpy() for name, f in own.items()}
    paddle.set_device(device)
    return found


def own(rows):
    return cut(rows, 0, mpu.get_data_parallel_world_size(), mpu.get_data_parallel_rank())


def tuned(count, kind, is_lazy=False):
    """A layer, and its reference."""
    with lazily(is_lazy):
        layer = build(count)
    weights = drawn(layer, adapters=False)
    if is_lazy:  # the weights are encoded as they are read
        vl.quantize(layer, kind)
    checkpoint.load(weights, layer, transpose=False)
    if kind and not is_lazy:
        vl.quantize(layer, kind)
    lora.attach(layer, TARGETS, rank=2, alpha=2 * SCALE)
    factors = drawn(layer, adapters=True)
    for local in (local for local in tensors_of(layer) if local.name in factors):
        if 0 not in local.shape:
            local.tensor.set_value(shard_of(factors[local.name], local))
    return layer, reference(weights, factors, kind)


def shard_of(whole, local):
    return take_shards(paddle.to_tensor(whole, place="cpu"), local.shard.cuts).numpy()


def assert_output(layer, wanted):
    assert_close(layer(leaf(own(X)))[0], own(wanted[0]), whole=wanted[0])


def assert_step(layer, wanted):
    """With no reducer: the optimizer's step completes the gradients."""
    x, trained = leaf(own(X)), [t for t in tensors_of(layer) if not t.tensor.stop_gradient]
    assert {local.name for local in trained} == set(wanted[2])
    out = layer(x)[0]
    (out * paddle.to_tensor(own(GRAD), "float32")).sum().backward()
    paddle.optimizer.SGD(0.0, parameters=[local.tensor for local in trained]).step()
    assert_close(out, own(wanted[0]), whole=wanted[0])
    assert_close(x.grad, own(wanted[1]), whole=wanted[1])
    for local in (local for local in trained if 0 not in local.shape):
        whole = wanted[2][local.name] / mpu.get_data_parallel_world_size()
        assert_close(local.tensor.grad, shard_of(whole, local), whole=whole)


@pytest.mark.parametrize("kind", [None, "bfloat16", "int8", "nf4"])
def test_on_one_rank(kind):
    before = calls("quantized_matmul")
    layer, wanted = tuned(3, kind)
    assert layer.experts.lora_A_gate_up_proj.shape == [3, HIDDEN, 4]  # two targets name it
    assert_step(layer, wanted)
    assert calls("quantized_matmul") - before == (16 if kind else 0)
    assert_output(pickle.loads(pickle.dumps(layer)), wanted)
    assert_output(lora.merge(copy.deepcopy(layer)), wanted)


@TWO
@THREE
@NPU
def test_over_the_experts_and_then_over_the_tensor_axis(shared_path):
    use_mesh(expert=WORLD)
    layer, wanted = tuned(2, "nf4", is_lazy=True)  # a third rank holds none
    assert_step(layer, wanted)
    checkpoint.save(shared_path / "first", layer)
    lora.save(shared_path / "adapter", layer)
    assert_output(lora.merge(layer), wanted)

    use_mesh(tensor=WORLD)
    layer = lora.attach(vl.quantize(build(2), "nf4"), TARGETS, rank=2, alpha=2 * SCALE)
    checkpoint.load(shared_path / "first", layer)
    assert_step(layer, wanted)
    checkpoint.save(shared_path / "second", layer)

    use_mesh(expert=WORLD)
    plain = build(2)
    with pytest.warns(UserWarning, match="no place") if ME == 0 else nullcontext():
        checkpoint.load(shared_path / "second", plain, strict=False)  # which decodes
    assert_output(lora.load(shared_path / "adapter", plain), wanted)


@FOUR
def test_over_both_axes_and_with_dropout():
    use_mesh(expert=2, tensor=2)
    layer, wanted = tuned(3, "int8")
    assert_step(layer, wanted)
    lora.attach(lora.merge(layer), "all-linear", dropout=0.5)
    assert not hasattr(layer.gate, "lora_A")
    reducer, out = mpu.GradientReducer(layer), layer(leaf(own(X)))[0]
    out.sum().backward()
    assert reducer.clip_grad_norm(1.0) > 0
    assert_close(out, own(wanted[0]), whole=wanted[0])


def test_what_does_not_fit_is_refused(tmp_path):
    with pytest.raises(UsageError, match="gate_proj and up_proj as one weight"):
        lora.attach(build(3), ["up_proj"])
    layer = lora.attach(vl.quantize(build(3), "int8", skip="shared_expert"), ["w1", "w3"])
    assert layer.shared_expert.down_proj.weight.dtype == paddle.float32
    with pytest.raises(UsageError, match="int8 already"):
        vl.quantize(layer, "nf4")
    lora.save(tmp_path / "adapter", layer)
    with pytest.raises(CheckpointError, match=r"\[3, 11, 14\], but experts.gate_up_proj has \[4,"):
        lora.load(tmp_path / "adapter", build(4))
