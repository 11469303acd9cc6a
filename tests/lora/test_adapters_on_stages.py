"""Adapters on a pipeline: their names, stages without any, and layers that stages share."""

import numpy as np
import paddle
import pytest
from axes import assert_close, draw
from meshes import NPU, THREE, WORLD, use_mesh
from paddle import nn
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer, SharedLayerDesc
from safetensors.numpy import load_file

from vendor_layers import checkpoint, lora, mpu
from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.paddle_internals.layers import named_tensors


class Block(nn.Layer):
    def __init__(self, number):
        super().__init__()
        self.number, self.proj, self.norm = number, nn.Linear(4, 4), nn.LayerNorm(4)


def build(virtual):
    words = [SharedLayerDesc("words", nn.Embedding, None, "weight", 5, 4) for _ in range(2)]
    layers = [words[0], *[LayerDesc(Block, number) for number in range(1, 7)], words[1]]
    model = PipelineLayer(layers, seg_method="layer:Block", num_virtual_pipeline_stages=virtual)
    blocks = [layer for layer in model.sublayers() if isinstance(layer, Block)]
    return model, blocks, [table.weight for table in model.shared_layers.values()]


@THREE
@pytest.mark.parametrize(("saved_as", "loaded_as"), [(2, 1), (1, 2)])
def test_adapters_and_trained_tensors_keep_their_places(saved_as, loaded_as, shared_path):
    use_mesh(pipeline=3)
    model, blocks, tables = build(saved_as)
    lora.attach(model, r"\d\.proj", rank=2)
    values = [(table, 9) for table in tables]
    values += [(p, block.number) for block in blocks for p in (block.proj.lora_B, block.norm.bias)]
    for parameter, value in values:
        parameter.stop_gradient = False
        parameter.set_value(paddle.full_like(parameter, value))
    lora.save(shared_path / "adapter", model)
    stored = load_file(shared_path / "adapter" / "adapter_model.safetensors")
    assert all((stored[f"base_model.model.{n}.proj.lora_B.weight"] == n).all() for n in range(1, 7))
    model, blocks, tables = build(loaded_as)
    lora.load(shared_path / "adapter", model)
    assert all((table == 9).all() for table in tables)
    for block in blocks:
        assert (block.proj.lora_B == block.number).all() and (block.norm.bias == block.number).all()


class Dense(nn.Layer):
    def __init__(self, seed):
        super().__init__()
        start = nn.initializer.Assign(draw(4, 4, seed=seed).astype("float32") / 2)
        self.proj = nn.Linear(4, 4, start, bias_attr=False)

    @property
    def weight(self):
        return self.proj.weight

    def forward(self, x):
        return self.proj(x)


class Reader(nn.Layer):
    """It holds the shared weight too, in no layer that could be adapted."""

    def __init__(self, seed):
        super().__init__()
        self.weight = self.create_parameter([4, 4])


def build_chain(last=Dense):
    """Layers 0 and 3 are one layer. Layer 2 is on the last of two stages."""
    ends = [SharedLayerDesc("ends", kind, None, "weight", 0) for kind in (Dense, last)]
    layers = [ends[0], LayerDesc(Dense, 1), LayerDesc(Dense, 2), ends[1]]
    cuts = [0, 2] if WORLD == 2 else [0, 1, 2]
    return PipelineLayer(layers, loss_fn=lambda out, y: (out * y).sum(), seg_method=cuts)


def run(model):
    """Two micro-batches. Returns the loss, and the rows and factors that it is linear in."""
    x, y = draw(2, 4, seed=8), draw(2, 4, seed=9)
    data = [paddle.to_tensor(part, "float32") for part in (x, y)]
    return mpu.pipeline_schedule(model, 2).forward_backward_pipeline(data, None).item(), x, y / 2


@THREE
@NPU
@pytest.mark.parametrize(
    ("target", "has_reducer"),
    [("2.proj", False), ("shared_layers.ends.proj", False), ("shared_layers.ends.proj", True)],
)
@pytest.mark.exhaustive(where="npu.*False")
def test_stages_with_no_target_or_a_shared_one(target, has_reducer, shared_path):
    use_mesh(pipeline=WORLD)
    paddle.seed(paddle.distributed.get_rank())  # the copies must not depend on it
    model = lora.attach(build_chain(), [target], rank=2, alpha=2)
    own, up = named_tensors(model), draw(2, 4, seed=7)
    if is_mine := f"{target}.lora_B" in own:
        own[f"{target}.lora_B"].set_value(up.astype("float32"))
    lora.save(shared_path / "adapter", model)
    stored = load_file(shared_path / "adapter" / "adapter_model.safetensors")
    down = stored[f"base_model.model.{target}.lora_A.weight"].T.astype("float64")
    model = lora.load(shared_path / "adapter", build_chain()) if has_reducer else model
    reducer = mpu.GradientReducer(model, broadcast=False) if has_reducer else None
    loss, x, grad = run(model)
    if reducer:
        reducer.finish()

    places = [2] if target == "2.proj" else [0, 3]
    weights = [draw(4, 4, seed=n % 3) / 2 + (n in places) * down @ up for n in range(4)]
    product = np.linalg.multi_dot
    assert loss == pytest.approx((product([x, *weights]) * grad).sum(), 1e-4)
    change = sum(
        product([np.eye(2), x, *weights[:n]]).T
        @ grad
        @ product([*weights[n + 1 :], *[np.eye(4)] * 2]).T
        for n in places
    )
    trained = {name: p for name, p in named_tensors(model).items() if not p.stop_gradient}
    assert len(trained) == 2 * is_mine
    for name, parameter in trained.items():
        assert_close(parameter.grad, change @ up.T if name.endswith("A") else down.T @ change)
    checkpoint.save(shared_path / "checkpoint", model)
    if reducer:
        reducer.close()
    assert run(lora.merge(model))[0] == pytest.approx(loss, 1e-4)


@THREE
def test_all_stages_refuse_together():
    use_mesh(pipeline=3)
    with pytest.raises(UsageError, match=r"2\.porj.*ends\.proj"):
        lora.attach(build_chain(), ["2.porj"])
    with pytest.raises((UsageError, UnsupportedError), match="The target 1 is a Dense"):
        lora.attach(build_chain(), ["1"])
    with pytest.raises(UsageError, match="no adapter to merge"):
        lora.merge(build_chain())
    with pytest.raises(UnsupportedError, match="tied to another stage's"):
        lora.merge(lora.attach(build_chain(Reader), ["ends.proj"]))
