"""Every causal language model of PaddleNLP, tiny, with weights that depend only on their names."""

import zlib

import numpy as np
import paddle
from paddlenlp import transformers
from paddlenlp.utils.log import logger

logger.set_level("ERROR")

SUFFIX = "ForCausalLM"
ALL = sorted(
    name.removesuffix(SUFFIX)
    for name in dir(transformers)
    if name.endswith(SUFFIX) and issubclass(getattr(transformers, name), paddle.nn.Layer)
)
LENGTH, VOCABULARY, PADDING = 8, 32, 5
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "seq_length": LENGTH,
    "max_position_embeddings": 16,
    "pad_token_id": PADDING,
    "use_cache": False,
}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
DEEPSEEK = EXPERTS | {
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "q_lora_rank": 8,
    "kv_lora_rank": 8,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 4,
    "v_head_dim": 6,
    "aux_loss_alpha": 0.5,
    "rope_scaling": {"type": "yarn", "factor": 2, "original_max_position_embeddings": 8},
}
BLENDERBOT = {
    "d_model": 16,
    "num_encoder_layers": 1,
    "num_decoder_layers": 1,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 24,
    "decoder_ffn_dim": 24,
}
GPT_J = {"n_embd": 16, "n_layer": 1, "n_head": 4, "rotary_dim": 2}
RESETS = {"reset_attention_mask": False, "reset_position_ids": False, "causal_mask": True}
OWN_SIZES = {
    "BigBird": {"attention_type": "default_attention"},
    "Blenderbot": BLENDERBOT,
    "BlenderbotSmall": BLENDERBOT,
    "Bloom": {"n_layer": 1},
    "ChatGLM": {"inner_hidden_size": 24, "num_attention_heads": 2},
    "ChatGLMv2": {"ffn_hidden_size": 24, "kv_channels": 4, "multi_query_group_num": 2},
    "CTRL": {"n_embd": 16, "n_layer": 1, "n_head": 4, "dff": 24},
    "CodeGen": GPT_J,
    "DeepseekV2": DEEPSEEK,
    "DeepseekV3": DEEPSEEK | {"topk_method": "noaux_tc", "n_group": 2, "topk_group": 1},
    "GPT": NO_DROPOUT,
    "GPTJ": GPT_J,
    "Gemma": {"head_dim": 4},
    "Jamba": {
        "num_hidden_layers": 2,
        "num_experts": 4,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "mamba_d_state": 4,
    },
    "Mixtral": {"num_local_experts": 4},
    "OPT": NO_DROPOUT | {"word_embed_proj_dim": 16},
    "QWen": {"kv_channels": 4},
    "Qwen2Moe": EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 12},
    "RoFormer": {"embedding_size": 16},
    "RW": {"n_layer": 1, "n_head": 4},
    "XLNet": {"d_model": 16, "n_layer": 1, "n_head": 4, "d_head": 4, "d_inner": 24},
    "Yuan": RESETS
    | {"num_key_value_heads": 4, "eod_token": 1, "sep_token": 2, "use_loss_mask": False},
}


def model_class(family):
    return getattr(transformers, family + SUFFIX)


def configure(family, **options):
    options = SIZES | OWN_SIZES.get(family, {}) | options
    if family == "XLNet":
        del options["max_position_embeddings"]
    config = model_class(family).config_class(**options)
    for name in {"fuse_attention_qkv", "fuse_attention_ffn"} & set(options):
        setattr(config, name, options[name])  # Llama's constructor drops them
    return config


def split(**options):
    rank = paddle.distributed.get_rank()
    return {"tensor_parallel_degree": 2, "tensor_parallel_rank": rank, **options}


def fill(model):
    """Several families start with zeros or ones, which would hide a wrong split."""
    for name, parameter in model.named_parameters():
        values = np.random.default_rng(zlib.crc32(name.encode())).normal(size=parameter.shape) / 4
        is_scale = parameter.ndim == 1 and name.endswith("weight")
        parameter.set_value((values + is_scale).astype("float32"))
    return model


def build(family, **options):
    return fill(model_class(family)(configure(family, **options)))


def batch(family):
    """Three rows, so that sequence parallel cuts one of them in two."""
    ids = np.random.default_rng(0).integers(VOCABULARY, size=(3, LENGTH + 1))
    ids[1, 3] = PADDING
    labels = ids[:, 1:].copy()
    labels[:, 2] = -100
    arrays = {"input_ids": ids[:, :-1], "labels": labels}
    if family == "ChatGLM":
        arrays["position_ids"] = np.tile(np.arange(LENGTH), (3, 2, 1))
        arrays["attention_mask"] = np.tril(np.ones((3, 1, LENGTH, LENGTH), "int64"))
    if family == "GPT":  # it ignores the label 0, and takes no negative one
        labels[:, 2] = 0
    return {name: paddle.to_tensor(array) for name, array in arrays.items()}


def loss_of(family, model):
    model.train()
    return model(**batch(family))[0]


def gradients(model):
    return {name: p.grad.numpy() for name, p in model.named_parameters() if p.grad is not None}


def weights(model):
    return {name: tensor.numpy().copy() for name, tensor in model.state_dict().items()}
