"""The form in which the base model has its layers in transformers, as far as that can be known."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from vendor_layers.checkpoint.formats.huggingface import folder as huggingface
from vendor_layers.checkpoint.formats.naming import Naming, TensorRequest, may_be_upright
from vendor_layers.checkpoint.formats.stored import Contents
from vendor_layers.core.layout import Layout
from vendor_layers.errors import CheckpointError


class BaseModel:
    """Read from the headers of its files, if `name` is a folder or is in Hugging Face's cache."""

    def __init__(self, name: str | None, keep_fused: bool | None) -> None:
        self._contents, self._keep_fused = _contents_of(name), keep_fused
        names = self._contents.tensors["model"] if self._contents else ()
        self._leaves = {_leaf(name.rpartition(".")[0]) for name in names}

    def forms(self, fused: str, parts: Sequence[str]) -> tuple[bool, bool]:
        """Whether to write a fused layer whole, and whether to write its parts.

        If nothing tells, it is both: peft takes the names that its model has, and skips the rest.
        """
        found = _leaf(fused) in self._leaves, any(_leaf(part) in self._leaves for part in parts)
        if any(found):
            return found
        return self._keep_fused is not False, self._keep_fused is not True

    def has_only_fused(self, layer: str) -> bool:
        fused = [name for name, parts in huggingface.FUSED.items() if _leaf(layer) in parts]
        return _leaf(layer) not in self._leaves and not self._leaves.isdisjoint(fused)

    def is_upright(self, weight: str, shape: tuple[int, ...]) -> bool | None:
        """Whether a linear layer's weight lies as `[in, out]`, as GPT-2's do. None if unknown."""
        if not may_be_upright(weight):
            return False
        if self._contents is None:
            return None
        need = TensorRequest([weight], Layout(shape), True)
        sources = Naming(self._contents, [need], None, None).sources(need)
        return not sources[0].is_transposed if sources else None


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def _contents_of(name: str | None) -> Contents | None:
    if not name:
        return None
    folder = Path(name).expanduser()
    if not folder.is_dir():
        with suppress(ImportError, ValueError):  # it is optional; and this may be no hub name
            from huggingface_hub import try_to_load_from_cache

            if isinstance(config := try_to_load_from_cache(name, huggingface.CONFIG), str):
                folder = Path(config).parent
    # A folder that cannot be read only leaves the form unknown. It must not cost the training.
    with suppress(CheckpointError, OSError):
        return huggingface.read(folder) if folder.is_dir() else None
    return None
