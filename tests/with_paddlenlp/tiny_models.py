"""Tiny PaddleNLP models whose weights are, at any degree, slices of the same NumPy arrays."""

import zlib

import numpy as np
import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.utils.sequence_parallel_utils import (
    register_sequence_parallel_allreduce_hooks,
)
from paddlenlp import transformers
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.utils.log import logger

import vendor_layers

logger.set_level("ERROR")

FAMILIES = ("Llama", "Qwen2")
LENGTH, VOCABULARY = 8, 48
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "seq_length": LENGTH,
    "max_position_embeddings": 32,
    "use_cache": False,
    "tie_word_embeddings": False,
}


def start_fleet():
    strategy = fleet.DistributedStrategy()
    degree = paddle.distributed.get_world_size()
    strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": degree, "pp_degree": 1}
    fleet.init(is_collective=True, strategy=strategy, log_level="WARNING")


def configure(family, degree=1, **options):
    config = getattr(transformers, f"{family}Config")()
    rank = paddle.distributed.get_rank() if degree > 1 else 0
    parallel = {"tensor_parallel_degree": degree, "tensor_parallel_rank": rank}
    for name, value in (SIZES | parallel | options).items():
        setattr(config, name, value)
    config.sequence_parallel &= degree > 1
    return config


def share(name, parameter, whole):
    """This rank's part of `whole`."""
    if list(whole.shape) == list(parameter.shape):
        return whole
    axis, degree = parameter.split_axis, paddle.distributed.get_world_size()
    parts = np.split(whole, 2, axis) if "gate_up_fused" in name else [whole]
    mine = [np.split(part, degree, axis)[paddle.distributed.get_rank()] for part in parts]
    return np.concatenate(mine, axis)


def build(family, degree=1, lora=None, hooks=True, **options):
    config = configure(family, degree, **options)
    model = getattr(transformers, f"{family}ForCausalLM")(config)
    if config.recompute:
        model.recompute_enable()
    if lora is not None:
        settings = {"r": 4, "lora_alpha": 8, "dtype": "float32", "tensor_parallel_degree": degree}
        model = LoRAModel(model, LoRAConfig(target_modules=[".*_proj"], **settings | lora))
        model.mark_only_lora_as_trainable()
    for name, parameter in model.named_parameters():
        shape = list(parameter.shape)
        if degree > 1 and parameter.is_distributed:
            shape[parameter.split_axis] *= degree
        whole = np.random.default_rng(zlib.crc32(name.encode())).normal(size=shape)
        whole = 1 + whole / 4 if "norm" in name else whole / config.hidden_size**0.5
        parameter.set_value(share(name, parameter, whole.astype("float32")))
    if config.sequence_parallel and hooks:
        register_sequence_parallel_allreduce_hooks(model, 1, hooks == "fused")
    model.train()
    return model


def batch(rows=2):
    ids = np.random.default_rng(0).integers(VOCABULARY, size=(rows, LENGTH + 1))
    labels = ids[:, 1:].copy()
    labels[:, 2] = -100
    return {"input_ids": ids[:, :-1], "labels": labels}


def tensors(arrays):
    return {k: paddle.to_tensor(v) if isinstance(v, np.ndarray) else v for k, v in arrays.items()}


def gradients(model):
    named = model.named_parameters()
    return {name: p.grad.astype("float32").numpy() for name, p in named if p.grad is not None}


def step(model, **inputs):
    """The loss and gradients of one batch."""
    loss = model(**tensors(batch() | inputs))[0]
    loss.backward()
    return float(loss), gradients(model)


def assert_arrays(model, found, expected, tolerance=1e-5):
    """Compares by parameter name, relative to the largest entry of any of the arrays."""
    assert found.keys() == expected.keys() and expected
    parameters = dict(model.named_parameters())
    scale = max(np.abs(whole).max() for whole in expected.values())
    for name, whole in expected.items():
        mine = share(name, parameters[name], whole)
        np.testing.assert_allclose(found[name], mine, rtol=0, atol=tolerance * scale, err_msg=name)


def assert_step(model, expected, **inputs):
    loss, found = step(model, **inputs)
    np.testing.assert_allclose(loss, expected[0], rtol=2e-6)
    assert_arrays(model, found, expected[1])


def calls():
    operations = vendor_layers.explain().to_dict()["operations"]
    return {name: entry["calls"] for name, entry in operations.items()}


def calls_since(before):
    return {name: count - before[name] for name, count in calls().items()}
