"""Which of a model's own tensors have changed beside its adapters, so that `save` loses none."""

from __future__ import annotations

import functools
import zlib
from dataclasses import dataclass, field

from paddle import Tensor, nn

from vendor_layers.checkpoint.formats.naming import is_computed
from vendor_layers.layers import conversion
from vendor_layers.mesh.records import TRAINED
from vendor_layers.paddle_internals.parameters import after_gradient, parameter_table
from vendor_layers.paddle_internals.storage import has_value
from vendor_layers.parallel.tensor.quantized_weight import encoding_of
from vendor_layers.training.gradients import gradient_of

# Paddle's names for a batch norm's statistics, and PyTorch's.
STATISTICS = {"_mean": "running_mean", "_variance": "running_var"}
_HISTORY = "_vendor_history"


@dataclass
class _History:
    """Of one layer, by its own names for its tensors. It stays through copies and pickles.

    Attributes:
        changed: They have had a gradient, or were loaded or merged into. They may be frozen now.
        checksums: The first values of those that change without a gradient.
    """

    changed: set[str] = field(default_factory=set)
    checksums: dict[str, int | None] = field(default_factory=dict)


def track(model: nn.Layer) -> None:
    """Take the model's present values for the base model's, but those that have a gradient."""
    for _, layer in conversion.named_layers(model):
        if _HISTORY in vars(layer):
            continue
        history = vars(layer)[_HISTORY] = _History()
        history.checksums = {leaf: _checksum(state) for leaf, state in _states(layer).items()}
        for leaf, parameter in parameter_table(layer).items():
            if parameter is not None and encoding_of(parameter) is None:
                if gradient_of(parameter, skips_sparse=True) is not None:
                    history.changed.add(leaf)
                after_gradient(parameter, functools.partial(history.changed.add, leaf))


def note_changes(model: nn.Layer, tensors: list[Tensor]) -> None:
    changed = set(map(id, tensors))
    for _, layer in conversion.named_layers(model):
        own = layer.state_dict(include_sublayers=False, use_hook=False)
        if leaves := {leaf for leaf, tensor in own.items() if id(tensor) in changed}:
            vars(layer).setdefault(_HISTORY, _History()).changed.update(leaves)


def changed_ids(model: nn.Layer) -> set[int]:
    """Those that can be trained now count too, since a resumed run has no history."""
    found = {id(p) for p in model.parameters() if not p.stop_gradient or hasattr(p, TRAINED)}
    for _, layer in conversion.named_layers(model):
        history, states = vars(layer).get(_HISTORY, _History()), _states(layer)
        own = layer.state_dict(include_sublayers=False, use_hook=False)
        found |= {id(tensor) for leaf, tensor in own.items() if leaf in history.changed}
        found |= {
            id(s) for leaf, s in states.items() if _checksum(s) != history.checksums.get(leaf)
        }
    return found


def _states(layer: nn.Layer) -> dict[str, Tensor]:
    own = layer.state_dict(include_sublayers=False, use_hook=False)
    return {
        leaf: tensor
        for leaf, tensor in own.items()
        if leaf in STATISTICS or not (leaf in parameter_table(layer) or is_computed(f".{leaf}"))
    }


def _checksum(tensor: Tensor) -> int | None:
    return zlib.crc32(tensor.numpy().tobytes()) if has_value(tensor) else None
