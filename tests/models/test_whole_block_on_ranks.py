"""Whole blocks, and their gradients in place, under all that completes a gradient across ranks."""

import dataclasses

import meshes
import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import mix_precision_utils
from paddle.distributed.sharding import group_sharded_parallel
from tiny_models import PLAIN, filled, rows

from vendor_layers import mpu
from vendor_layers.resolver import resolve

pytestmark = meshes.TWO
LLAMA = dataclasses.replace(PLAIN, qkv_bias=False, tie_word_embeddings=True)
LEVELS = "os", "os_g", "p_g_os"


def trained(how, has_hooks):
    """The logits after two steps of two micro-batches, and how many blocks ran whole in them."""
    meshes.use_mesh(tensor=1, pipeline=1 + (how == "pipeline"), sharding=1 + (how in LEVELS))
    model = wrapped = filled(LLAMA)
    for name, layer in model.named_sublayers():
        if has_hooks and name.endswith(".mlp"):
            layer.register_forward_pre_hook(lambda *_: None)
    optimizer = paddle.optimizer.SGD(0.1, model.parameters())
    if how in LEVELS:
        wrapped, optimizer, _ = group_sharded_parallel(model, optimizer, how, segment_size=1)
    elif how == "DataParallel":
        wrapped = paddle.DataParallel(model)
    elif how == "main_grad":
        mix_precision_utils.MixPrecisionLayer(model)
        optimizer = mix_precision_utils.MixPrecisionOptimizer(optimizer)
    reducer = mpu.GradientReducer(model) if how in ("reducer", "main_grad") else None
    before, own = resolve().calls["transformer_block"], meshes.ME * (how != "pipeline")
    for step in range(2):
        batches = [rows(3, 13, seed=4 * step + 2 * turn + own)[:2] for turn in range(2)]
        if how == "pipeline":
            model.forward_backward(batches)
        else:
            for batch in batches:
                wrapped(*batch).backward()
                if reducer is not None:
                    reducer.finish()
        optimizer.step()
        optimizer.clear_grad()
    whole = resolve().calls["transformer_block"] - before
    return wrapped(rows(1, 13)[0]).numpy(), whole


@pytest.mark.parametrize(
    "how", ["step", "reducer", "main_grad", "DataParallel", "pipeline", *LEVELS]
)
def test_one_rank_may_run_whole_blocks_while_the_other_calls_layers(how):
    expected, _ = trained(how, has_hooks=True)
    found, whole = trained(how, has_hooks=meshes.ME == 0)
    assert bool(whole) == (meshes.ME == 1 and how != "p_g_os")
    np.testing.assert_allclose(found, expected, atol=1e-5)
