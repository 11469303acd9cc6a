"""The known families, and the reading of a `config.json` by its family's rules."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from vendor_layers.checkpoint.formats.files import read_json
from vendor_layers.core.layout import whole_number
from vendor_layers.errors import CheckpointError, UnsupportedError, UsageError
from vendor_layers.models.config import Config
from vendor_layers.models.rope import ORIGINAL_LENGTH, Rope

Stored = Mapping[str, Any]
Declaration = Callable[[Stored], Mapping[str, Any]]

# The keys that `Config` takes as they are, with the defaults that most families give them.
_COMMON = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "initializer_range": 0.02,
    "max_position_embeddings": 2048,
    "pad_token_id": None,
    "attention_dropout": 0.0,
}
_LAYER_TYPES = {"full_attention": False, "attention": False, "sliding_attention": True}
_families: dict[str, tuple[Stored, Declaration]] = {}


def register_family(model_type: str, **defaults: Any) -> Callable[[Declaration], Declaration]:
    """A decorator that teaches `from_pretrained` another `model_type`.

    The function gets the contents of `config.json`, with `defaults` for the keys that it lacks. It
    returns the fields of `Config` in which the family differs from a plain Llama. The sizes, the
    rope and the other keys that all families share are read without it.
    """
    if not isinstance(model_type, str):
        raise UsageError('Give the model_type first, as in @register_family("llama").')

    def register(declaration: Declaration) -> Declaration:
        _families[model_type] = {**_COMMON, "rope_theta": 10000.0, **defaults}, declaration
        return declaration

    return register


def read_config(folder: str | os.PathLike[str]) -> Config:
    """The architecture that the folder's `config.json` means to transformers."""
    path = Path(folder) / "config.json"
    if not os.path.lexists(path):
        raise CheckpointError(f"{folder} has no config.json. {_where_the_model_is(Path(folder))}")
    try:
        return _config_of(read_json(path))
    except UnsupportedError as error:
        raise UnsupportedError(f"{path}: {error}") from error
    except UsageError as error:
        raise CheckpointError(f"{path}: {error}") from error
    except KeyError as error:
        raise CheckpointError(f"{path} lacks the key {error}.") from error
    except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} has a value of the wrong kind: {error}.") from error


def _where_the_model_is(folder: Path) -> str:
    if (folder / "adapter_config.json").exists():
        return (
            "It holds an adapter. Give its base model, and apply it with generate's --adapter or "
            "with lora.load. `vendor-layers export` merges the two."
        )
    within = sorted(str(path.parent) for path in folder.glob("*/config.json"))
    return f"Did you mean {' or '.join(within[:3])}?" if within else "Give a model's folder."


def _config_of(written: Stored) -> Config:
    model_type = written.get("model_type")
    if model_type not in _families:
        raise UnsupportedError(
            f"The model_type {model_type!r} is not implemented. We have "
            f"{', '.join(sorted(_families))}, and models.register_family adds others."
        )
    defaults, declaration = _families[model_type]
    stored = {**defaults, **written}
    if stored.get("quantization_config"):
        raise UnsupportedError(
            "Folders with a quantization_config are not implemented. Take the unquantised model: "
            "we have quantize for bfloat16, int8 and nf4."
        )
    require(stored, per_layer_config=None, is_causal=True)
    fields = {name: stored[name] for name in _COMMON} | {"model_type": model_type}
    fields["attention_dropout"] = fields["attention_dropout"] or 0.0
    whole_number("num_hidden_layers", stored["num_hidden_layers"])
    fields.update(declaration(stored))
    fields["rope"] = fields.get("rope") or rope_of(stored)
    return Config(**fields)


def require(stored: Stored, **implemented: Any) -> None:
    """Refuse any other value of these keys. Null, 0 and false are one."""
    for key, value in implemented.items():
        if (stored.get(key, value) or None) != (value or None):
            ours = {None: "null", True: "true", False: "false"}.get(value, value)
            raise UnsupportedError(
                f"{key}={stored[key]!r} is not implemented. We have only {ours}."
            )


def rope_parameters(stored: Stored) -> dict[str, Any]:
    """`rope_scaling` replaces all of `rope_parameters`. Keys outside them fill their gaps."""
    given = stored.get("rope_scaling") or stored.get("rope_parameters") or {}
    if any(isinstance(value, Mapping) for value in given.values()):
        raise UnsupportedError("A rope for each layer type is not implemented for this family.")
    found = {key: stored[key] for key in ("rope_theta", "partial_rotary_factor") if key in stored}
    found.update(given)
    if stored.get(ORIGINAL_LENGTH) is not None:  # unlike those, this one prevails
        found[ORIGINAL_LENGTH] = stored[ORIGINAL_LENGTH]
    return found


def rope_of(stored: Stored, **options: Any) -> Rope:
    parameters, length = rope_parameters(stored), stored["max_position_embeddings"]
    return Rope.from_parameters(parameters, length, **options)


def windows(
    stored: Stored, window: int | None, by_default: Callable[[int], Any]
) -> tuple[int | None, ...]:
    """Each layer's, by `layer_types`. Without that key, `by_default(layer)` says if it has one."""
    if (types := stored.get("layer_types")) is None:
        slides: Iterable[Any] = map(by_default, range(stored["num_hidden_layers"]))
    elif unknown := [kind for kind in types if kind not in _LAYER_TYPES]:
        raise UnsupportedError(
            f"The layer type {unknown[0]!r} is not implemented. We have full_attention and "
            "sliding_attention."
        )
    else:
        slides = map(_LAYER_TYPES.get, types)
    if any(slides := list(slides)) and not window:
        raise UsageError("Some layers have sliding_attention, but no sliding_window is in use.")
    return tuple(window if slide else None for slide in slides)


def on_every_layer(stored: Stored, window: int | None) -> tuple[int | None, ...]:
    return (window,) * stored["num_hidden_layers"]


def balancing_weight(stored: Stored) -> float:
    """transformers adds the balancing loss only if it is told to return the routers' logits."""
    return stored.get("router_aux_loss_coef", 0.001) if stored.get("output_router_logits") else 0.0
