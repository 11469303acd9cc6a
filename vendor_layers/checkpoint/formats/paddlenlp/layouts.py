"""Layouts for checkpoints that record none: from a layout file, or known for a model family."""

from __future__ import annotations

import fnmatch
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vendor_layers.checkpoint.formats import limits
from vendor_layers.checkpoint.formats.files import read_bytes
from vendor_layers.core.layout import Layout, whole_number
from vendor_layers.errors import CheckpointError, UsageError

_KEYS = ("axis", "parts", "granularity", "kv_heads")
_EXAMPLE = '{"*.fc1.weight": {"axis": 1}, "*.norm.*": "replicated"}'


@dataclass(frozen=True)
class Rule:
    """A `Layout` without its shape. `parts` may be a number of equal parts."""

    axis: int | None = None
    parts: int | tuple[int, ...] = 1
    granularity: int = 1
    kv_heads: int | None = None

    def layout(self, shapes: Sequence[tuple[int, ...]]) -> Layout:
        """The layout of the tensor that these shards make up, if they follow this rule."""
        shape = list(shapes[0])
        if self.axis is None:
            return Layout(tuple(shape))
        if any(not -len(found) <= self.axis < len(found) for found in shapes):
            raise UsageError(f"Its shape {shape} has no axis {self.axis}.")
        parts = self.parts
        if isinstance(parts, int):
            limits.require("a rule's number of parts", parts, limits.FUSED_PARTS)
            length = sum(found[self.axis] for found in shapes)
            if length % parts:
                raise UsageError(f"Its {length} features are not {parts} equal parts.")
            parts = (length // parts,) * parts
        shape[self.axis] = sum(parts)
        return Layout(tuple(shape), self.axis % len(shape), parts, self.granularity, self.kv_heads)


class LayoutFile:
    """A JSON object from name patterns to rules. The first pattern that matches decides."""

    def __init__(self, path: Path) -> None:
        data = read_bytes(path, limits.LAYOUT_FILE_BYTES, "the layout file ")
        try:
            found = json.loads(data, object_pairs_hook=_without_repeats)
            if not isinstance(found, dict):
                raise UsageError("it must be an object from name patterns to rules.")
            self._rules = {pattern: _rule(pattern, rule) for pattern, rule in found.items()}
        except (ValueError, RecursionError) as error:
            detail = str(error).rstrip(".")
            if not isinstance(error, UsageError):
                detail += ". JSON needs double quotes, and has no comments or trailing commas"
            raise UsageError(
                f"{path} is not a layout file: {detail}. Example: {_EXAMPLE}"
            ) from error

    def rule(self, name: str) -> Rule | None:
        matching = (p for p in self._rules if p == name or fnmatch.fnmatchcase(name, p))
        return next((self._rules[pattern] for pattern in matching), None)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key.strip() in found:
            raise UsageError(f"{key!r} appears twice. Keep one.")
        found[key.strip()] = value
    return found


def _number(what: str, value: Any, minimum: int = 1) -> int:
    if (isinstance(value, str) and value.strip().removeprefix("-").isdecimal()) or (
        isinstance(value, float) and value.is_integer()
    ):
        value = int(value)
    return whole_number(what, value, minimum)


def _rule(pattern: str, given: Any) -> Rule:
    if isinstance(given, str) and given.strip().lower() == "replicated":
        return Rule()
    fields = {k.lower(): v for k, v in given.items()} if isinstance(given, dict) else {}
    if unknown := sorted(set(fields) - set(_KEYS)):
        raise UsageError(f"{pattern!r} has the key {unknown[0]!r}. Use {', '.join(_KEYS)}.")
    fields = {key: value for key, value in fields.items() if value is not None}
    if "axis" not in fields:
        raise UsageError(f'{pattern!r} must be "replicated", or an object with an "axis".')
    axis = _number(f"the axis of {pattern!r}", fields.pop("axis"), -8)
    sizes: dict[str, Any] = {}
    if isinstance(fields.get("parts"), list) and fields["parts"]:
        sizes["parts"] = tuple(_number(f"a part of {pattern!r}", n) for n in fields.pop("parts"))
    elif "kv_heads" in fields:
        raise UsageError(
            f'{pattern!r} has "kv_heads", so ranks may repeat heads. Give it "parts" as a list of '
            "whole sizes."
        )
    sizes |= {key: _number(f"{key} of {pattern!r}", value) for key, value in fields.items()}
    return Rule(axis, **sizes)


class FamilyLayouts:
    """How PaddleNLP splits Llama and Qwen2. Which tensors it splits depends on the degree."""

    NAMES = ("llama", "qwen2")

    def __init__(self, config: dict[str, Any], path: Path) -> None:
        self.name = config["model_type"]
        self._tied = bool(config.get("tie_word_embeddings"))
        keys = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads")
        try:
            sizes = [whole_number(key, config.get(key)) for key in keys]
            kv_heads = config.get("num_key_value_heads") or sizes[-1]
            self._kv_heads = whole_number("num_key_value_heads", kv_heads)
        except UsageError as error:
            raise CheckpointError(f"{path} does not describe the model: {error}") from error
        self._vocab, self._hidden, self._intermediate, self._heads = sizes

    def check_degree(self, degree: int, names: Sequence[str]) -> None:
        """Refuse a degree at which PaddleNLP could not build the model."""
        sizes = {"num_attention_heads": self._heads, "intermediate_size": self._intermediate}
        if self.name == "qwen2" or any(".qkv_proj." in name for name in names):
            sizes["num_key_value_heads"] = self._kv_heads
        for key, size in sizes.items():
            if size % degree:
                common = math.gcd(*sizes.values())
                fit = [n for n in range(1, min(common, limits.DEGREE) + 1) if common % n == 0]
                raise UsageError(
                    f"PaddleNLP cannot run this {self.name} at degree {degree}, which does not "
                    f"divide {key}={size}. Choose one of {', '.join(map(str, fit))}."
                )

    def rule(self, name: str, degree: int) -> Rule | None:
        layer, leaf = ["", *name.split(".")][-2:]
        width = self._hidden // self._heads
        keys, inner = self._kv_heads * width, self._intermediate
        vocab_axis = None if self._vocab % degree else 0 if self._tied else 1
        heads = Rule(-1, (keys,), width) if self._kv_heads % degree == 0 else Rule()
        fused = self._hidden + 2 * keys
        columns = {
            "q_proj": Rule(-1, (self._hidden,), width),
            "k_proj": heads,
            "v_proj": heads,
            # Grouped by key-value head: its queries, its key, its value.
            "qkv_proj": Rule(-1, (fused,), fused // self._kv_heads),
            "gate_proj": Rule(-1, (inner,)),
            "up_proj": Rule(-1, (inner,)),
            "gate_up_fused_proj": Rule(-1, (inner, inner)),
        }
        weights = {
            "o_proj": Rule(0, (self._hidden,), width),
            "down_proj": Rule(0, (inner,)),
            "embed_tokens": Rule(None if vocab_axis is None else 0, (self._vocab,)),
            "lm_head": Rule(vocab_axis, (self._vocab,)),
            **dict.fromkeys(("input_layernorm", "post_attention_layernorm", "norm"), Rule()),
        }
        return {"weight": columns | weights, "bias": columns}.get(leaf, {}).get(layer)
