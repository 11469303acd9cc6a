"""An adapter's folder as peft has it. It needs no model."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vendor_layers.checkpoint.formats.dtypes import convert, raw
from vendor_layers.checkpoint.formats.files import os_errors, read_json
from vendor_layers.checkpoint.formats.huggingface import folder as huggingface
from vendor_layers.checkpoint.formats.permissions import replacing_files
from vendor_layers.checkpoint.formats.reader import Reader
from vendor_layers.checkpoint.formats.safetensors import Writer
from vendor_layers.checkpoint.formats.stored import Stored
from vendor_layers.checkpoint.formats.values import Values
from vendor_layers.checkpoint.formats.weight_sets import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from vendor_layers.errors import CheckpointError

_PREFIX = "base_model.model."
_ENDINGS = {
    False: (".lora_A.weight", ".lora_B.weight"),
    True: (".lora_embedding_A", ".lora_embedding_B"),
}
# The settings under which a weight changes by `scale * B @ A`, and the base model's stay as they
# are. Any other must be off. These are read, or tell only what the tensors show, or how the factors
# were trained:
_ANY_VALUE = {
    *("r", "lora_alpha", "lora_dropout", "rank_pattern", "alpha_pattern", "modules_to_save"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("base_model_name_or_path", "revision", "task_type", "auto_mapping", "peft_version"),
    *("inference_mode", "runtime_config", "eva_config"),
    # These take effect only with another setting, which is refused.
    *("megatron_core", "qalora_group_size", "loftq_config", "corda_config", "astra_config"),
}
_VALUES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
    "bias": ("none", "all", "lora_only"),
    **dict.fromkeys(("use_rslora", "fan_in_fan_out", "ensure_weight_tying"), (True, False, None)),
}
# The further copies that peft stores of a table in `modules_to_save`, once tokens were added.
_SPARE_COPY = re.compile(r"\.(original_module|modules_to_save)\.")

# peft wraps the layer of experts once for each stack that it adapts, the first stack innermost.
_STACKS, _INNER = ("gate_up_proj", "down_proj"), ".base_layer"
_PARAMETERS = re.compile(rf"(.*\.)?({'|'.join(_STACKS)}|gate\.weight)")


@dataclass
class Module:
    """One layer's adapter. `down` is `[in, rank]` and `up` is `[rank, out]`, as Paddle has them.

    For a stack of experts, both are stacks, and `name` is that of the parameter.
    """

    name: str
    is_embedding: bool
    down: np.ndarray
    up: np.ndarray
    scale: float

    @property
    def rank(self) -> int:
        return self.down.shape[-1]

    @property
    def is_stack(self) -> bool:
        return self.down.ndim == 3

    @property
    def weight(self) -> str:
        return self.name if self.is_stack else f"{self.name}.weight"

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the weight, as Paddle has it."""
        return *self.down.shape[:-1], self.up.shape[-1]

    @property
    def alpha(self) -> float:
        alpha = self.scale * self.rank
        return round(alpha) if round(alpha) / self.rank == self.scale else alpha


@dataclass
class Folder:
    """`others` are the model's own tensors that peft stores too.

    `replaced` names those that peft gives a layer as a copy of its own, and `trainable` those
    that it goes on to train. `freezes_up` is for MiCA, which trains only the first factors.
    """

    modules: list[Module]
    others: dict[str, np.ndarray]
    replaced: set[str]
    trainable: set[str]
    dropout: float
    are_upright: bool
    freezes_up: bool


def read(path: Path) -> Folder:
    if not (path / ADAPTER_CONFIG).is_file():
        raise CheckpointError(
            f"{path} has no {ADAPTER_CONFIG}. Give a folder that lora.save or peft wrote."
        )
    config = read_json(path / ADAPTER_CONFIG)
    _require_plain_lora(path / ADAPTER_CONFIG, config)
    if not (path / ADAPTER_WEIGHTS).exists() and (path / "adapter_model.bin").exists():
        raise CheckpointError(f"{path} holds a pickle. Save it again with peft, as safetensors.")
    reader = Reader(huggingface.read(path / ADAPTER_WEIGHTS))
    arrays = {
        name.removeprefix(_PREFIX): array_of(reader, stored)
        for name, stored in reader.contents.tensors["model"].items()
        if not _SPARE_COPY.search(name) or not _has_first_copy(name, reader)
    }
    modules = []
    try:
        for is_embedding, (first, second) in _ENDINGS.items():
            names = [key.removesuffix(first) for key in arrays if key.endswith(first)]
            for name in names:
                down, up = arrays.pop(name + first).T, arrays.pop(name + second).T
                if stack := _stack_of(config, name, names):
                    name, (down, up) = stack, _by_expert(config, stack, down, up)
                scale = _scale(config, name, down, up, 3 if stack else 2)
                modules.append(Module(name, is_embedding, down, up, scale))
        layers = config.get("modules_to_save") or []
        if not isinstance(layers, list):
            raise TypeError("modules_to_save is not a list")
        dropout = float(config.get("lora_dropout") or 0)
        if not 0 <= dropout < 1:
            raise ValueError(f"lora_dropout is {dropout}")
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        detail = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise CheckpointError(f"The adapter in {path} is malformed: {detail}.") from error
    if not modules:
        raise CheckpointError(f"{path / ADAPTER_WEIGHTS} holds no LoRA factors. Save it again.")
    others = {name.replace(".base_layer.", "."): array for name, array in arrays.items()}
    replaced = {name for name in others if any(f".{layer}." in f".{name}" for layer in layers)}
    biases = {name for name in others if name.endswith(".bias") and config.get("bias") != "none"}
    are_upright = bool(config.get("fan_in_fan_out"))
    is_mica = config.get("init_lora_weights") == "mica"
    return Folder(modules, others, replaced, replaced | biases, dropout, are_upright, is_mica)


def _stack_of(config: dict[str, Any], name: str, names: Sequence[str]) -> str | None:
    """The parameter that the factors under `name` adapt, if it is a stack of experts."""
    layer, targets = name.removesuffix(_INNER), config.get("target_parameters") or ()
    stacks = [f"{layer}.{stack}" for stack in _STACKS if f".{layer}".endswith(".experts")]
    stacks = [s for s in stacks if any(f".{s}".endswith(f".{target}") for target in targets)]
    if stacks and len(stacks) != 1 + (layer + _INNER in names):
        raise ValueError(f"the factors of {layer} are not those of its target_parameters")
    return stacks[-1 if name == layer else 0] if stacks else None


def _by_expert(
    config: dict[str, Any], name: str, down: np.ndarray, up: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """peft has the experts side by side: the outer index in one factor, the inner in the other."""
    rank = int(_setting(config, "rank_pattern", "r", name))
    if not (down.ndim == up.ndim == 2 and rank > 0 and down.shape[1] == len(up)) or len(up) % rank:
        raise ValueError(f"the factors of {name} do not have rank {rank} for each expert")
    return (
        down.reshape(len(down), -1, rank).swapaxes(0, 1),
        up.reshape(rank, -1, up.shape[1]).swapaxes(0, 1),
    )


def _as_stored(module: Module, stacks: Collection[str]) -> tuple[str, np.ndarray, np.ndarray]:
    """The name of its factors, and those as matrices."""
    if not module.is_stack:
        return module.name, module.down, module.up
    layer, _, stack = module.name.rpartition(".")
    is_inner = stack == _STACKS[0] and f"{layer}.{_STACKS[1]}" in stacks
    down, up = module.down.swapaxes(0, 1), module.up.swapaxes(0, 1)
    return layer + _INNER * is_inner, down.reshape(len(down), -1), up.reshape(-1, up.shape[2])


def _has_first_copy(name: str, reader: Reader) -> bool:
    layer, leaf = _SPARE_COPY.split(name)[0], name.rpartition(".")[2]
    return f"{layer}.{leaf}" in reader.contents.tensors["model"]


def array_of(reader: Reader, stored: Stored) -> np.ndarray:
    whole = Values(reader, stored).whole()
    is_half = stored.encoding is None and stored.dtype in ("float16", "bfloat16")
    return convert(whole, stored.dtype, "float32") if is_half else whole


def _require_plain_lora(path: Path, config: dict[str, Any]) -> None:
    for key, value in ({"peft_type": None} | config).items():
        is_off = value is None or value is False or value in ([], {})
        if key == "target_parameters" and isinstance(value, list):
            is_off = all(_PARAMETERS.fullmatch(str(target)) for target in value)
        if not (value in _VALUES[key] if key in _VALUES else is_off or key in _ANY_VALUE):
            raise CheckpointError(
                f"{path} has {key}={value!r}, and only plain LoRA is supported. Merge the adapter "
                "with peft, and load that model with checkpoint.load."
            )


def _setting(config: dict[str, Any], patterns: str, key: str, name: str) -> float:
    for pattern, value in (config.get(patterns) or {}).items():
        if re.match(rf"(.*\.)?({pattern})$", name):
            return float(value)
    return float(config.get(key, 8))


def _scale(config: dict[str, Any], name: str, down: np.ndarray, up: np.ndarray, ndim: int) -> float:
    rank = _setting(config, "rank_pattern", "r", name)
    if not (down.ndim == up.ndim == ndim and down.shape[-1] == up.shape[-2] == rank > 0):
        shapes = f"{list(down.T.shape)} and {list(up.T.shape)}"
        raise ValueError(f"{name} should have rank {rank:g}, but its factors are {shapes}")
    alpha = _setting(config, "alpha_pattern", "lora_alpha", name)
    if not math.isfinite(alpha):
        raise ValueError(f"the alpha of {name} is {alpha}")
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def write(
    path: Path, modules: Sequence[Module], others: dict[str, np.ndarray], settings: dict[str, Any]
) -> None:
    """Each file is replaced whole, and keeps its permissions. Other files in the folder stay."""
    (rank, alpha), _ = Counter((m.rank, m.alpha) for m in modules).most_common(1)[0]
    # A stack is always in the patterns, since peft may add one of its own for it after these.
    config = settings | {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {
            f"^{re.escape(m.name)}": m.rank for m in modules if m.rank != rank or m.is_stack
        },
        "alpha_pattern": {
            f"^{re.escape(m.name)}": m.alpha for m in modules if m.alpha != alpha or m.is_stack
        },
    }
    arrays: dict[str, np.ndarray] = {}
    stacks = {module.name for module in modules if module.is_stack}
    for module in modules:
        name, down, up = _as_stored(module, stacks)
        first, second = (_PREFIX + name + end for end in _ENDINGS[module.is_embedding])
        arrays |= {first: down.T, second: up.T}
    arrays |= {_PREFIX + name: array for name, array in others.items()}
    listing = [(name, array.dtype.name, array.shape) for name, array in arrays.items()]
    with os_errors(f"write {path}"), replacing_files(path) as staging:
        with Writer(staging / ADAPTER_WEIGHTS, "model", listing, {"format": "pt"}) as writer:
            for name, array in arrays.items():
                writer.write(name, [raw(array)])
        (staging / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n", "utf-8")
