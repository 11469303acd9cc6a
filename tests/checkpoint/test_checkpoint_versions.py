"""Stored samples, and the parts of version 2 that are written here from the manual alone."""

import itertools
import json
import random
import shutil
import struct
import tempfile
import zlib
from pathlib import Path

import checkpoint_models as models
import numpy as np
import paddle
import pytest
from checkpoint_files import edit_manifest, expected_shard, refusal, succeeds
from hypothesis import given, settings
from hypothesis import strategies as st
from paddle import nn
from safetensors.numpy import load_file, save_file

import vendor_layers as vl
from vendor_layers import checkpoint
from vendor_layers.checkpoint.formats.native import manifest
from vendor_layers.checkpoint.formats.reader import Reader
from vendor_layers.core.layout import Layout, Shard
from vendor_layers.errors import CheckpointError


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_sample_of_each_version_always_opens(tmp_path, version):
    """Never rewrite these folders. Two ranks saved them; each tensor counts up from its offset.

    Version 3 also has a buffer `own`, which was 10 on one rank and 11 on the other.
    """
    folder = shutil.copytree(Path(__file__).with_name(f"version_{version}"), tmp_path / "copy")
    report = json.loads(succeeds("inspect", folder, "--json"))
    assert (report["version"], report["degrees"]["tensor"]) == (version, 2)
    model = nn.LayerDict(
        {
            "embed": vl.VocabParallelEmbedding(5, 2),
            "fused": vl.ColumnParallelLinear(2, 6, has_bias=False, output_sizes=(3, 3)),
            "head": vl.VocabParallelEmbedding(5, 2),
        }
    )
    model["head"].weight = model["embed"].weight
    rate = paddle.optimizer.lr.StepDecay(1.0, 1, 0.5)
    optimizer = paddle.optimizer.AdamW(rate, parameters=model.parameters())
    if has_copies := version == 3:
        model.register_buffer("own", paddle.to_tensor([0]))
        with pytest.raises(CheckpointError, match=r"own in .* tensor axis.*first_copy"):
            checkpoint.load(folder, model)
    with pytest.warns(UserWarning, match="holds none" if version == 1 else "tensor 2 is now 1"):
        extra = checkpoint.load(
            folder, model, optimizer, restore_random=True, first_copy=has_copies
        )
    if has_copies:
        reader = Reader(contents := manifest.read(folder))
        copies = contents.tensors["model"]["own"].every_copy
        assert [reader.read(copy, Shard(copy.layout)).item() for copy in copies] == [10, 11]
        assert model.own.item() == 10
    if version == 2:
        assert report["scaler"]["scale"] == 512
    if version > 1:
        assert extra == {"step": 1}
        assert random.random() == random.Random(7).random()
        assert np.random.rand() == np.random.RandomState(7).rand()
    found = models.snapshot(model, optimizer)
    for name, shape in (("embed.weight", (5, 2)), ("fused.weight", (2, 6))):
        for suffix, offset in (("", 0), ("/moment1", 100), ("/moment2", 200)):
            expected = offset + np.arange(np.prod(shape)).reshape(shape)
            np.testing.assert_array_equal(found[name + suffix], expected)
        assert found[f"{name}/beta1_pow_acc"] == pytest.approx(0.81)
    assert (rate.last_epoch, optimizer.get_lr()) == (1, 0.5)


def write_by_the_manual(folder, tensors, **more):
    """From {name: (whole array, [(axis, degree, the mesh's axis), ...], other keys)}."""
    folder.mkdir()
    files, entries = {}, {}
    for name, (whole, splits, keys) in tensors.items():
        first, *further = [
            {"layout": {"shape": whole.shape, "axis": axis}, "degree": degree, "over": over}
            for axis, degree, over in splits
        ]
        pieces = []
        for rank, place in enumerate(itertools.product(*(range(split[1]) for split in splits))):
            shard, file = whole, f"{name}-{rank}.safetensors"
            for (axis, degree, _), index in zip(splits, place, strict=True):
                shard = expected_shard(shard, Layout(shard.shape, axis), degree, index)
            save_file({name: np.ascontiguousarray(shard)}, folder / file)
            data = (folder / file).read_bytes()
            start = 8 + struct.unpack("<Q", data[:8])[0]
            files[file] = {"section": "model", "size": len(data), "header_size": start}
            files[file]["header_crc32"] = zlib.crc32(data[:start])
            pieces.append(
                {"rank": rank, "file": file, "offset": start, "crc32": zlib.crc32(data[start:])}
            )
        described = {"dtype": whole.dtype.name, "stages": [0], "further": further, "pieces": pieces}
        entries[name] = first | described | keys
    data = {"format": "vendor_layers", "version": 2, "aliases": {}, "optimizer": None, "crc32": 0}
    data |= {"mesh": {"data": 1, "pipeline": 1, "tensor": 1}, "files": files}
    data |= {"tensors": {"model": entries, "optimizer": {}}, **more}
    (folder / "manifest.json").write_text(json.dumps(data))
    edit_manifest(folder, lambda data: None)
    return folder


@settings(max_examples=25)
@given(
    st.tuples(*[st.integers(1, 5)] * 3),
    st.permutations([0, 1, 2]),
    st.permutations(["tensor", "expert", "tensor_y"]),
    st.lists(st.integers(1, 3), min_size=1, max_size=3),
)
def test_a_tensor_split_on_several_axes_loads_and_reshards(shape, axes, overs, degrees):
    whole = np.arange(np.prod(shape), dtype="float32").reshape(shape)
    splits = list(zip(axes, degrees, overs, strict=False))
    with tempfile.TemporaryDirectory() as name:
        source = write_by_the_manual(Path(name, "a"), {"0": (whole, splits, {})})
        succeeds("reshard", source, f"{name}/b", "--degree", 2)
        for folder in (source, f"{name}/b"):
            checkpoint.load(
                folder, model := nn.ParameterList([paddle.create_parameter(shape, "float32")])
            )
            np.testing.assert_array_equal(model[0].numpy(), whole)


def test_adapters_and_codes_are_kept_and_never_taken_for_values(tmp_path):
    encoding = {"kind": "int8", "tensors": {"scales": "scales"}}
    adapters = {"default": {"kind": "lora", "rank": 1, "tensors": ["lora_A"]}}
    tensors = {
        "weight": (np.ones((2, 4), "int8"), [(1, 2, "tensor")], {"encoding": encoding}),
        "scales": (np.ones(4, "float32"), [(0, 2, "tensor")], {}),
        "lora_A": (np.ones((2, 1), "float32"), [(None, 1, "tensor")], {}),
    }
    source = write_by_the_manual(tmp_path / "a", tensors, adapters=adapters)
    succeeds("reshard", source, tmp_path / "b", "--degree", 1)
    report = json.loads(succeeds("inspect", tmp_path / "b", "--json"))
    assert (report["adapters"], report["tensors"][0]["encoding"]) == (adapters, encoding)
    assert load_file(tmp_path / "b" / "model.safetensors")["weight"].shape == (2, 4)
    with pytest.raises(CheckpointError, match="encoding of weight has no valid layout"):
        checkpoint.load(source, nn.Linear(2, 4, bias_attr=False))
    edit_manifest(source, lambda data: data["tensors"]["model"].pop("scales"))
    assert "weight needs scales" in refusal("inspect", source)
