"""Tiny PaddleFormers models and batches, with weights that are the same at every degree."""

import zlib

import numpy as np
import paddle
from paddleformers import transformers
from paddleformers.peft import LoRAConfig, LoRAModel

LENGTH, ROWS, VOCABULARY, PAD = 16, 4, 48, 2
HEADS, KEY_HEADS, WIDTH = 4, 2, 64  # the narrowest head that Ascend's rotary kernel takes
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": HEADS * WIDTH,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KEY_HEADS,
    "head_dim": WIDTH,
    "max_sequence_length": LENGTH,
    "max_position_embeddings": 64,
    "pad_token_id": PAD,
    "use_cache": False,
}
WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
# With whatever a family has that another degree or a pipeline could lose.
FAMILIES = {
    "Llama": {
        "attention_bias": True,
        "lm_head_bias": True,
        "tie_word_embeddings": False,
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
    },
    "Ernie4_5": {"use_bias": True},
    "Gemma3": {**WINDOWS, "query_pre_attn_scalar": 16, "final_logit_softcapping": 3.0},
    "GptOss": {**WINDOWS, "num_local_experts": 2, "num_experts_per_tok": 2},
    "Phi3": {**WINDOWS, "partial_rotary_factor": 0.5},
}
IDS = np.random.default_rng(0).integers(VOCABULARY, size=(ROWS, LENGTH + 1))
IDS[:, 3] = PAD
DOCUMENTS = (0, 6), (6, LENGTH)
PROMPT, CHOSEN = 5, 10  # where DPO's prompt and its chosen answer end


def configure(family, degree=1, **options):
    name = "Gemma3TextConfig" if family == "Gemma3" else f"{family}Config"
    rank = paddle.distributed.get_rank() % degree
    split = {"tensor_model_parallel_size": degree, "tensor_parallel_rank": rank}
    config = getattr(transformers, name)(**SIZES | FAMILIES[family] | split)
    for option, value in options.items():
        setattr(config, option, value)
    return config


def class_of(family, staged=False):
    return getattr(transformers, f"{family}ForCausalLM{'Pipe' * staged}")


def adapted(model):
    dtype = str(model.parameters()[0].dtype).removeprefix("paddle.")
    return LoRAModel(model, LoRAConfig(target_modules=[".*_proj"], r=4, lora_alpha=4, dtype=dtype))


def named(model):
    """By the names of the plain model, in which a tied head is the embedding."""
    model = model.model if isinstance(model, LoRAModel) else model
    tied = (
        {"lm_head.weight": "model.embed_tokens.weight"} if model.config.tie_word_embeddings else {}
    )
    found = model.state_dict()
    return {
        tied.get(name, name).replace("lm_head.embed_tokens", "model.embed_tokens"): tensor
        for name, tensor in found.items()
    }


def _split(family, name):
    """The axis along which a tensor is split, and the proportions of its fused parts."""
    layer, leaf = name.split(".")[-2:]
    if layer in ("embed_tokens", "lm_head") or leaf == "sinks":
        return 0, [1]
    if layer in ("o_proj", "down_proj"):
        return (0 if leaf in ("weight", "lora_A") else None), [1]
    if not layer.endswith("_proj") or leaf == "lora_A":
        return None, [1]
    if layer == "qkv_proj" and family == "Phi3":
        return -1, [HEADS, KEY_HEADS, KEY_HEADS]
    return -1, [1, 1] if "gate" in layer and "up" in layer else [1]


def share(family, name, whole, degree):
    axis, parts = _split(family, name)
    if axis is None or degree == 1:
        return whole
    cuts = np.cumsum(parts)[:-1] * whole.shape[axis] // sum(parts)
    rank = paddle.distributed.get_rank() % degree
    pieces = [np.split(part, degree, axis)[rank] for part in np.split(whole, cuts, axis)]
    return np.concatenate(pieces, axis)


def start(family, name, shape, degree=1):
    """This rank's share of a tensor's first values, which bfloat16 holds exactly."""
    shape, axis = list(shape), _split(family, name)[0]
    if axis is not None:
        shape[axis] *= degree
    draws = np.random.default_rng(zlib.crc32(name.encode())).integers(-16, 17, shape)
    whole = draws / (8 if name.endswith("sinks") else 128) + ("norm" in name and family != "Gemma3")
    return share(family, name, whole.astype("float32"), degree)


def fill(family, model, degree=1):
    for name, tensor in named(model).items():
        values = paddle.to_tensor(start(family, name, tensor.shape, degree))
        tensor.set_value(values.astype(tensor.dtype))
    return model


def values(tensor):
    return tensor.astype("float32").numpy()


def pieces(data):
    """What a batch holds, as unpacked and unpadded sequences with their labels."""
    spans = {"plain": [(0, LENGTH)], "packed": DOCUMENTS, "padded": [(0, LENGTH - 5)]}[data]
    return [(IDS[:, a:b], IDS[:, a + 1 : b + 1]) for a, b in spans]


def _dense(ends):
    queries, keys = np.indices([LENGTH, LENGTH])
    return ((keys <= queries) & (queries < ends))[None].astype("float32")


def rows(data, dense=False):
    """A data set, as PaddleFormers' collators lay it out. One row in two is padded on the left."""
    found = []
    for index, ids in enumerate(IDS):
        row = {"input_ids": ids[:-1], "labels": ids[1:]}
        if data == "padded":
            real = np.arange(LENGTH) < LENGTH - 5
            row["labels"] = np.where(real, ids[1:], -100)
            row |= {"attention_mask": real.astype("int64"), "position_ids": np.arange(LENGTH)}
            row = {name: np.roll(column, 5 * (index % 2)) for name, column in row.items()}
        elif data == "packed":
            ends = np.concatenate([[b] * (b - a) for a, b in DOCUMENTS])
            row["position_ids"] = np.concatenate([np.arange(b - a) for a, b in DOCUMENTS])
        elif data == "preferences":
            ends = np.array([LENGTH] * PROMPT + [CHOSEN] * (CHOSEN - PROMPT) + [LENGTH] * 6)
            row["position_ids"] = np.r_[:CHOSEN, PROMPT : PROMPT + LENGTH - CHOSEN]
            row["response_labels"] = np.where(np.arange(LENGTH) < PROMPT, -100, row.pop("labels"))
        if data in ("packed", "preferences"):
            indices = {"attn_mask_startend_row_indices": ends.astype("int32")[None, :, None]}
            row |= {"attention_mask": _dense(ends)} if dense else indices
        found.append(row)
    return found


def collate(batch):
    found = {name: np.stack([row[name] for row in batch]) for name in batch[0]}
    if "response_labels" in found:
        found["response_indexs"] = np.array(
            [[n, PROMPT, CHOSEN, LENGTH] for n in range(len(batch))]
        )
    return found
