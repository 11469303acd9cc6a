"""The names of the files that hold a model's weights, in every library's form."""

from __future__ import annotations

import re

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
SUPERSEDED = ".superseded"  # what a save adds to the names of older weights in its folder
_ENDING = (
    r"\.(safetensors|bin|pth?|ckpt|h5|msgpack|onnx|onnx_data|gguf|ot|tflite|mlmodel|keras|pdparams"
    r"|pdopt|pdiparams|distcp)(\.index)?([.\w]*\.json)?"
)
_ANY = re.compile(rf".*{_ENDING}")
_OF_A_MODEL = re.compile(
    rf"((pytorch_|tf_|flax_|rust_)?model|consolidated)(\W.*|_state.*)?{_ENDING}"
)


def holds_tensors(name: str) -> bool:
    return _ANY.fullmatch(name) is not None or name.endswith(SUPERSEDED)


def is_a_models(name: str) -> bool:
    """Whether some library would load this file as the model's weights, or once would have."""
    return _OF_A_MODEL.fullmatch(name) is not None or name.endswith((".gguf", SUPERSEDED))
