"""Published language models on any mesh. See docs/reference/models.md.

Importing this package does not import Paddle, so a command can check a folder before it starts
any ranks.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from vendor_layers.core import lazy
from vendor_layers.models import families  # noqa: F401  (they register themselves)
from vendor_layers.models.config import Config
from vendor_layers.models.hub import folder_of
from vendor_layers.models.registry import read_config, register_family
from vendor_layers.models.rope import Rope
from vendor_layers.models.tokenizer import Tokenizer

__all__ = [
    "CausalLM",
    "Config",
    "Rope",
    "Tokenizer",
    "folder_of",
    "from_pretrained",
    "read_config",
    "register_family",
]

if TYPE_CHECKING:
    from vendor_layers.models.causal_lm import CausalLM
else:

    def __getattr__(name: str) -> Any:
        if name != "CausalLM":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with lazy.showing_the_cause(f"{__name__}.{name}"):
            from vendor_layers.models.causal_lm import CausalLM

        return CausalLM


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    quantize: str | None = None,
    *,
    sequence_parallel: bool = False,
    recompute: bool = False,
) -> CausalLM:
    """A published model on the current mesh, in `eval()` mode. Every rank must call this.

    Each rank reads only its own shards, and converts them to Paddle's default dtype.

    Args:
        name_or_folder: A folder with `config.json` and safetensors, or a Hugging Face hub name.
        quantize: "bfloat16", "int8" or "nf4", as for `quantize`. The weights are encoded as they
            are read, so the unquantised model is never held.
        sequence_parallel, recompute: As for `CausalLM`.
    """
    from vendor_layers.models.loading import load

    return load(folder_of(name_or_folder), quantize, sequence_parallel, recompute)
