"""An export's config.json, changed so that it describes the weights that are beside it."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_QUANTIZATION = ("quantization_config", "compression_config")
QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")


class Configuration:
    """A model of several parts keeps its language model's settings under `text_config`."""

    def __init__(self, original: dict[str, Any]) -> None:
        self.data = copy.deepcopy(original)
        text = self.data.get("text_config")
        self._levels = [self.data, *([text] if isinstance(text, dict) else [])]

    def _parts(self, level: dict[str, Any]) -> Iterator[dict[str, Any]]:
        yield level
        for key, value in level.items():
            if isinstance(value, dict) and key.endswith("_config") and key not in _QUANTIZATION:
                yield from self._parts(value)

    def _holding(self, keys: tuple[str, ...], value: int) -> list[tuple[dict[str, Any], str]]:
        return [(level, key) for level in self._levels for key in keys if level.get(key) == value]

    def resize_vocabulary(self, old: int, new: int) -> bool:
        """False if it does not state the old size, and so cannot state the new one."""
        found = self._holding(("vocab_size",), old)
        for level, key in found:
            level[key] = new
        return bool(found)

    def keep_layers(self, old: int, new: int) -> bool:
        """Likewise. Lists such as `layer_types` have an item for each layer."""
        found = self._holding(_LAYER_COUNTS, old)
        for level, key in found:
            level[key] = new
            for name, value in level.items():
                is_for_each = name.endswith(("_types", "_type", "_per_layer", "rope_layers"))
                if is_for_each and isinstance(value, list) and len(value) == old:
                    level[name] = value[:new]
        return bool(found)

    def untie(self) -> None:
        for level in self._levels:
            level["tie_word_embeddings"] = False

    def set_dtype(self, dtype: str) -> None:
        for level in self._parts(self.data):
            level.update(dict.fromkeys({"dtype", "torch_dtype"} & set(level), dtype))

    @property
    def is_quantized(self) -> bool:
        return any(level.get(key) for level in self._levels for key in _QUANTIZATION)

    def drop_quantization(self) -> None:
        for level in self._levels:
            for key in _QUANTIZATION:
                level.pop(key, None)
