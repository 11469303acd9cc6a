"""Fused layers that were saved without their parts, by this release or an earlier one."""

import json

import numpy as np
import paddle
import pytest
from paddle import nn

import vendor_layers as vl
from vendor_layers import checkpoint, cli, mpu
from vendor_layers.checkpoint.formats.native import manifest
from vendor_layers.errors import CheckpointError

pytestmark = pytest.mark.ranks(2)
Attention = type("Attention", (nn.Layer,), {"__module__": "paddlenlp.transformers.any.modeling"})


def build(name, parts=None):
    model = nn.Layer()
    model.block = nn.Layer()
    model.block.attn = Attention()
    layer = vl.ColumnParallelLinear(4, 12, has_bias=True)
    model.block.attn.add_sublayer(name, layer)
    for parameter in layer.parameters() if parts else ():
        mpu.set_tensor_model_parallel_attributes(parameter, True, -1, parts)
    return model, paddle.optimizer.Adam(0.1, parameters=model.parameters())


def step(model, optimizer):
    sum(parameter.sin().sum() for parameter in model.parameters()).backward()
    optimizer.step()
    optimizer.clear_grad()


def save(path, name, says):
    """Unless the manifest `says` what it knows, it is as earlier releases wrote it."""
    model, optimizer = build(name)
    step(model, optimizer)
    with pytest.warns(UserWarning, match="right only at this tensor degree"):
        checkpoint.save(path, model, optimizer)
    paddle.distributed.barrier()
    if not says and paddle.distributed.get_rank() == 0:
        data = json.loads((path / manifest.NAME).read_text())
        for entry in data["tensors"]["model"].values():
            assert entry.pop("known_parts") is False
        (path / manifest.NAME).write_text(json.dumps(data | {"crc32": manifest.checksum(data)}))
    paddle.distributed.barrier()
    return model, optimizer


def reshard(source, destination, degree):
    return cli.main(["reshard", str(source), str(destination), f"--degree={degree}", "--quiet"])


@pytest.mark.parametrize(("name", "says"), [("qkv_proj", True), ("c_attn", False)])
def test_only_the_saved_degree_opens(name, says, shared_path, tmp_path, capsys):
    save(shared_path, name, says)
    assert reshard(shared_path, tmp_path / "same", 2) == 0
    for source in (shared_path, tmp_path / "same"):
        for degree in (1, 3):
            assert reshard(source, tmp_path / "other", degree) == 2
            assert "without its parts" in capsys.readouterr().err
    plain = nn.Layer()
    plain.block = nn.Sequential(("attn", nn.Sequential((name, nn.Linear(4, 12)))))
    with pytest.raises(CheckpointError, match="without its parts"):
        checkpoint.load(shared_path, plain)


@pytest.mark.parametrize("says", [True, False])
def test_a_model_that_declares_the_parts_resumes_and_frees_it(says, shared_path, tmp_path, capsys):
    saved = save(shared_path / "before", "c_attn", says)
    resumed = build("c_attn", parts=3)
    checkpoint.load(shared_path / "before", *resumed)
    for model, optimizer in (saved, resumed):
        step(model, optimizer)
    for theirs, ours in zip(saved[0].parameters(), resumed[0].parameters(), strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy())
    checkpoint.save(shared_path / "after", *resumed)
    assert reshard(shared_path / "after", tmp_path / "whole", 1) == 0
    assert "fused" not in capsys.readouterr().err


def test_a_layer_that_may_be_grouped_by_head_reshards_with_a_warning(shared_path, tmp_path, capsys):
    save(shared_path / "earlier", "qkv_proj", says=False)
    assert reshard(shared_path / "earlier", tmp_path / "warned", 1) == 0
    assert "taken as one block" in capsys.readouterr().err
    checkpoint.save(shared_path / "declared", build("qkv_proj", parts=1)[0])
    assert reshard(shared_path / "declared", tmp_path / "quiet", 1) == 0
    assert "taken as one block" not in capsys.readouterr().err
