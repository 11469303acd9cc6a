"""The plain model with rounded weights, and with adapters."""

import numpy as np
import paddle
import plain_models as plain
from paddle import nn
from support import draw, fill

from vendor_layers import lora
from vendor_layers.core import quant_formats
from vendor_layers.mesh.records import shard_of


def rounded(rows, kind):
    """Of an `[out, in]` matrix."""
    if kind == "bfloat16":
        return paddle.to_tensor(rows, place="cpu").astype("bfloat16").astype("float32").numpy()
    levels = quant_formats.NF4_LEVELS if kind == "nf4" else np.arange(-127, 128) / 127
    size, flat = 64 if kind == "nf4" else rows.shape[1], rows.astype("float64").ravel()
    for start in range(0, flat.size, size):
        block = flat[start : start + size]
        choices = levels * np.abs(block).max()
        block[:] = choices[np.abs(block[:, None] - choices).argmin(1)]
    return flat.reshape(rows.shape).astype("float32")


def rounded_model(kind, **options):
    model = plain.build(**options)
    for layer in model.sublayers():
        if isinstance(layer, nn.Linear):
            layer.weight.set_value(rounded(layer.weight.numpy().T.copy(), kind).T.copy())
        elif isinstance(layer, nn.Embedding):
            layer.weight.set_value(rounded(layer.weight.numpy(), kind))
    return model


WHOLE = ["embed", "qkv_proj", "o_proj", "up", "down", "head"]


def factors(model):
    return {name: p for name, p in model.named_parameters() if "lora_" in name}


def adapted(model, targets=WHOLE):
    lora.attach(model, targets, rank=3, alpha=6)
    for seed, parameter in enumerate(factors(model).values()):
        fill(parameter, draw(*shard_of(parameter).layout.shape, seed=seed) / 8)
    return model
