"""A small Llama with random weights, for the tests that need a whole model."""

import numpy as np
import paddle

from vendor_layers import models
from vendor_layers.models import inputs

SIZES = {"vocab_size": 259, "hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}


def config(*sizes, **settings):
    usual = SIZES | {"tie_word_embeddings": True, "rms_norm_eps": 1e-5}
    return models.Config(**usual | dict(zip(SIZES, sizes, strict=False)) | settings)


def llama(*sizes, sequence_parallel=False, recompute=False, **settings):
    options = {"sequence_parallel": sequence_parallel, "recompute": recompute}
    return models.CausalLM(config(*sizes, **settings), **options)


@paddle.no_grad()
def next_logits(model, ids, caches=None, replay=None):
    """One step of `generate`, on the test's own caches."""
    start = caches[0].length if caches else 0
    positions = np.arange(start, start + len(ids))[None]
    tables = inputs.rotary_tables(model.config, positions, positions[:, -1:] + 1)
    given = inputs.Inputs(paddle.to_tensor([ids]), tables, caches=caches)
    return model._next_logits(replay, given).numpy()[0]
