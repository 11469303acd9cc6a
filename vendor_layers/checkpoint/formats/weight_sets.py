"""A folder may hold several sets of weights, of different ages. Only one is read, or passed on."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path

from vendor_layers.checkpoint.formats.files import os_errors
from vendor_layers.checkpoint.formats.stored import some

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_ENDING = (
    r"\.(safetensors|bin|pth?|ckpt|h5|msgpack|onnx|onnx_data|gguf|ot|tflite|mlmodel|keras|pdparams"
    r"|pdopt|pdiparams|distcp)(\.index)?([.\w]*\.json)?"
)
_ANY = re.compile(rf".*{_ENDING}")
_OF_A_MODEL = re.compile(
    rf"((pytorch_|tf_|flax_|rust_)?model|consolidated)(\W.*|_state.*)?{_ENDING}"
)
_RIVAL = re.compile(r"model\.safetensors(\.index\.json)?|model_state\.tp00\.pdparams")
_OTHER_FORM = re.compile(r"pytorch_model\.bin(\.index\.json)?|model_state\.pdparams")


def holds_tensors(name: str) -> bool:
    return _ANY.fullmatch(name) is not None


def is_a_models(name: str) -> bool:
    """Whether some library would load this file as the model's weights."""
    return _OF_A_MODEL.fullmatch(name) is not None or name.endswith(".gguf")


def doubts(folder: Path, used: Collection[str]) -> list[str]:
    """What to tell someone who reads the files `used`, of which the first names the set."""
    chosen = next(iter(used))
    with os_errors(f"read {folder}"):
        others = [e for e in sorted(folder.iterdir()) if e.name not in used and e.is_file()]
        written = (folder / chosen).stat().st_mtime_ns
        # Published folders hold the same weights in several forms, which is no cause for doubt.
        rivals = [
            entry.name
            for entry in others
            if _RIVAL.fullmatch(entry.name)
            or (_OTHER_FORM.fullmatch(entry.name) and entry.stat().st_mtime_ns > written)
        ]
    found = [
        f"{folder} holds several sets of weights. That of {chosen} was read, and that of "
        f"{some(rivals)} may be newer. Remove the one that is out of date."
    ] * bool(rivals)
    if any(entry.name == ADAPTER_CONFIG for entry in others):
        found.append(f"{folder} also holds an adapter, which only lora.load applies.")
    return found
