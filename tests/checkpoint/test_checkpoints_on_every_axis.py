"""One seed gives one checkpoint on every mesh, and the offline commands take it."""

import dataclasses
import itertools
import json

import numpy as np
import paddle
import tiny_llama
from hypothesis import given
from hypothesis import strategies as st
from meshes import FOUR, ME, use_mesh
from safetensors.numpy import load_file

from vendor_layers import checkpoint, models, mpu
from vendor_layers.checkpoint.formats.read_plan import plan
from vendor_layers.checkpoint.formats.stored import Piece, Stored
from vendor_layers.cli import main
from vendor_layers.core.layout import Layout, Shard

CONFIG = tiny_llama.config(
    13, 10, 7, 2, 6, 2, head_dim=4, qkv_bias=True, num_experts=3, router_aux_loss_coef=0.01
)
MESHES = [{}, {"expert": 4}, {"expert": 2, "tensor": 2}, {"x": 2, "y": 2}, {"pipeline": 2, "y": 2}]


def trained(mesh):
    use_mesh(**mesh)
    model, ids = models.CausalLM(CONFIG), paddle.arange(12).reshape([2, 6])
    optimizer = paddle.optimizer.Momentum(0.1, parameters=model.parameters())
    reducer = mpu.GradientReducer(model)
    model.forward_backward([(row, 12 - row) for row in ids.split(2)])
    reducer.step(optimizer)
    return model, optimizer


def whole_tensors(folder):
    assert main(["reshard", str(folder), f"{folder}-whole", "--degree", "1", "--quiet"]) == 0
    return {
        **load_file(f"{folder}-whole/model.safetensors"),
        **load_file(f"{folder}-whole/optimizer.safetensors"),
    }


@FOUR
def test_every_mesh_saves_the_same_tensors_under_the_same_names(shared_path):
    for number, mesh in enumerate(MESHES):
        checkpoint.save(shared_path / str(number), *trained(mesh))
    if ME:
        return
    wanted = whole_tensors(shared_path / "0")
    assert np.abs(wanted["model.layers.1.mlp.experts.down_proj/velocity"]).max() > 1e-4
    for number in range(1, len(MESHES)):
        found = whole_tensors(shared_path / str(number))
        assert found.keys() == wanted.keys()
        for name, values in wanted.items():
            np.testing.assert_allclose(found[name], values, rtol=0, atol=2e-6, err_msg=name)

    def splits(number, name):
        tensors = json.loads((shared_path / f"{number}/manifest.json").read_text())["tensors"]
        entry = tensors["model"][f"model.layers.0.{name}"]
        return [(s["over"], s["degree"], s["layout"]["axis"]) for s in (entry, *entry["further"])]

    assert splits(2, "mlp.experts.gate_up_proj") == [("expert", 2, 0), ("tensor", 2, 2)]
    assert splits(3, "self_attn.qkv_proj.weight") == [("tensor_x", 2, 1), ("tensor_y", 2, 0)]


@FOUR
def test_a_2d_checkpoint_reshards_to_a_tensor_degree_and_loads_into_the_plain_model(shared_path):
    checkpoint.save(shared_path / "2d", trained({"x": 2, "y": 2})[0])
    if ME == 0:
        paths = [str(shared_path / name) for name in ("2d", "1d")]
        assert main(["reshard", *paths, "--degree", "3", "--quiet"]) == 0
        entries = json.loads((shared_path / "1d/manifest.json").read_text())["tensors"]["model"]
        assert entries["model.layers.0.self_attn.qkv_proj.weight"]["degree"] == 3
    wanted, model = trained({"tensor": 4})[0].state_dict(), models.CausalLM(CONFIG)
    checkpoint.load(shared_path / "1d", model)
    for name, tensor in model.state_dict().items():
        np.testing.assert_allclose(tensor.numpy(), wanted[name].numpy(), atol=2e-6, err_msg=name)


@st.composite
def all_tiles(draw, shape):
    axes = draw(st.permutations(range(len(shape))))[: draw(st.integers(1, len(shape)))]
    layouts = [
        Layout(shape, axis, (cut := draw(st.integers(0, shape[axis])), shape[axis] - cut))
        for axis in axes
    ]
    degrees = [draw(st.integers(1, 4)) for _ in axes]
    tiles = []
    for ranks in itertools.product(*map(range, degrees)):
        first, *further = map(Shard, layouts, degrees, ranks)
        tiles.append(dataclasses.replace(first, further=tuple(further)))
    return tiles


def part_of(whole, tile):
    for cut in tile.cuts:
        places = np.concatenate([np.arange(*span) for span in cut.ranges])
        whole = whole.take(places, cut.layout.axis)
    return whole


@given(st.data(), st.tuples(*[st.integers(1, 6)] * 3))
def test_tiles_of_any_splits_fill_those_of_any_others(data, shape):
    whole = np.arange(np.prod(shape)).reshape(shape)
    saved, wanted = (data.draw(all_tiles(shape)) for _ in range(2))
    first, *further = saved[0].cuts
    held = {tile.number: part_of(whole, tile) for tile in saved}
    pieces = tuple(Piece.of(first.layout, first.degree, n, "", further=further) for n in held)
    stored = Stored("", "int64", first.layout, first.degree, pieces, further=tuple(further))
    tile = data.draw(st.sampled_from(wanted))
    out = np.full(tile.shape, -1)
    for copy in plan(stored, tile):
        out[copy.target] = held[copy.piece.rank][copy.source]
    np.testing.assert_array_equal(out, part_of(whole, tile))
