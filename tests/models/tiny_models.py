"""Configurations that between them use every part of the decoder. No size divides evenly."""

import dataclasses

import numpy as np
import paddle

from vendor_layers import checkpoint, models

PLAIN = models.Config(29, 10, 7, 3, 6, 2, head_dim=4, initializer_range=0.3, qkv_bias=True)
GEMMA_LIKE = dataclasses.replace(
    PLAIN,
    hidden_act="gelu_pytorch_tanh",
    tie_word_embeddings=True,
    pad_token_id=3,
    o_bias=True,
    mlp_bias=True,
    qk_norm=True,
    windows=(3, None, 3),
    rope=models.Rope(50.0, fraction=0.5),
    window_rope=models.Rope(9.0, interleaved=True),
    norm_offset=True,
    post_norms=True,
    embedding_scale=3.0,
    final_logit_softcapping=4.0,
)
LONG = {"factor": 4, "short_factor": [1, 2], "long_factor": [3, 5]}
EXPERTS = dataclasses.replace(
    PLAIN,
    qk_norm=True,
    rope=models.Rope(50.0, "longrope", LONG | {"original_max_position_embeddings": 5}),
    num_experts=3,
    shared_expert_intermediate_size=5,
    dense_layers=(1,),
    router_aux_loss_coef=0.5,
)
CONFIGS = {"plain": PLAIN, "gemma_like": GEMMA_LIKE, "experts": EXPERTS}


def rows(batch=4, length=9, seed=0):
    """Ids, labels of which some do not count, and segment ids."""
    draws = np.random.default_rng(seed)
    ids = draws.integers(0, PLAIN.vocab_size, [batch, length])
    labels = np.where(draws.random(ids.shape) < 0.3, -100, ids)
    return ids, labels, (draws.random(ids.shape) < 0.2).cumsum(1)


def filled(config, weights=None, **options):
    """With these whole weights, or else with some in which no norm or bias is trivial."""
    paddle.seed(0)
    model, draws = models.CausalLM(config, **options), np.random.default_rng(0)
    if weights is not None:
        checkpoint.load(weights, model, transpose=False)
    for name, p in model.named_parameters() if weights is None else ():
        mean, spread = "norm" in name and not config.norm_offset, 1 if "embed" in name else 0.3
        p.set_value(draws.normal(mean, spread, p.shape).astype("float32"))
    return model
