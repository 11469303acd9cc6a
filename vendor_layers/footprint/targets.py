"""Which weights `--lora-targets` names, found from the decoder's names alone."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from vendor_layers.checkpoint.formats.huggingface.experts import published_layers
from vendor_layers.checkpoint.formats.huggingface.folder import FUSED
from vendor_layers.errors import UsageError
from vendor_layers.finetuning.recipe import ALL_LINEAR, Recipe
from vendor_layers.models import Config

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
QKV, OUTPUT = "self_attn.qkv_proj", "self_attn.o_proj"
MLP, EXPERTS, SHARED = "mlp", "mlp.experts", "mlp.shared_expert"
ROUTER, SHARED_GATE = "mlp.gate", "mlp.shared_expert_gate"
GATE_UP, DOWN = "gate_up_proj", "down_proj"


class Target(NamedTuple):
    """One adapter. `part` is its place in a fused weight, or None if it adapts all of that."""

    weight: str
    rank: int
    part: int | None = None


def has_experts(config: Config, layer: int) -> bool:
    return config.num_experts > 0 and layer not in config.dense_layers


def _weights_of(config: Config, layer: int) -> list[str]:
    holders, routers = [MLP], []
    if has_experts(config, layer):
        has_shared = config.shared_expert_intermediate_size > 0
        holders, routers = [EXPERTS, *[SHARED] * has_shared], [ROUTER, *[SHARED_GATE] * has_shared]
    return [QKV, OUTPUT, *routers, *(f"{h}.{leaf}" for h in holders for leaf in (GATE_UP, DOWN))]


class Targets:
    """The adapters of the embedding and the head, and those of each block by its own names."""

    def __init__(self, config: Config, recipe: Recipe) -> None:
        self._rank, self._names = recipe.lora_r, set[str]()
        self._is_all = recipe.lora_targets == ALL_LINEAR
        patterns = {} if recipe.full else _patterns(recipe.lora_targets)
        self._patterns = list(patterns.values())
        ends = [EMBEDDING, *[HEAD] * (not config.tie_word_embeddings)]
        self.ends = self._among("", [] if self._is_all else ends)
        self.blocks = [
            self._among(f"model.layers.{layer}.", _weights_of(config, layer))
            for layer in range(config.num_hidden_layers)
        ]
        for typed, matches in patterns.items():
            if not any(map(matches, self._names)):
                leaves = sorted({name.rpartition(".")[2] for name in self._names})
                near = ", ".join(difflib.get_close_matches(typed[:200], leaves, cutoff=0))
                raise UsageError(
                    f"{typed!r} in --lora-targets matches no layer. The nearest names are: {near}."
                )

    def _is_named(self, name: str) -> bool:
        self._names.add(name)
        return any(matches(name) for matches in self._patterns)

    def _among(self, path: str, weights: Iterable[str]) -> tuple[Target, ...]:
        return tuple(target for weight in weights for target in self._of_weight(path, weight))

    def _of_weight(self, path: str, weight: str) -> list[Target]:
        holder, _, leaf = f"{path}{weight}".rpartition(".")
        is_named = self._is_named(path + weight)
        if weight.startswith(f"{EXPERTS}."):  # the layers that a stack joins share one adapter
            ways = [
                [self._is_named(f"{holder}.{name}") for name in way]
                for way in published_layers(leaf)
            ]
            joined = next((len(way) for way in ways if all(way)), int(is_named))
            if not joined and any(map(any, ways)):
                raise UsageError(
                    "The experts' gate and up projections are one weight, and --lora-targets names "
                    "only one of them. Name both, or give longer names that leave out the experts."
                )
            return [Target(weight, joined * self._rank)] if joined else []
        parts = [self._is_named(f"{holder}.{part}") for part in FUSED.get(leaf, ())]
        if self._is_all and (parts or weight in (ROUTER, SHARED_GATE)):
            is_named = False
        if is_named:
            return [Target(weight, self._rank)]
        return [Target(weight, self._rank, part) for part, named in enumerate(parts) if named]


def _patterns(targets: str) -> dict[str, Callable[[str], object]]:
    """A test of a whole name, for each thing that was typed. Each must match some layer."""
    if targets == ALL_LINEAR:
        return {targets: bool}
    if re.fullmatch(r"[\w., ]*", targets):
        names = targets.replace(",", " ").split() or [""]
        return {name: re.compile(rf"(.*\.)?{re.escape(name)}").fullmatch for name in names}
    try:
        return {targets: re.compile(targets).fullmatch}
    except re.error as error:
        raise UsageError(
            f"--lora-targets {targets!r} is neither a list of names nor a regular expression: "
            f"{error}."
        ) from error
