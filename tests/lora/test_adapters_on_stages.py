"""An adapter's folder has the same names whether or not the pipeline's stages are virtual."""

import paddle
import pytest
from meshes import THREE, use_mesh
from paddle import nn
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer, SharedLayerDesc
from safetensors.numpy import load_file

from vendor_layers import lora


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
