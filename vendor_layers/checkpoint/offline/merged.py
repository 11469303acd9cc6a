"""A checkpoint's tensors as its model computes with them: whole, decoded, with adapters added."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from vendor_layers.checkpoint.formats.dtypes import convert
from vendor_layers.checkpoint.formats.naming import TensorRequest
from vendor_layers.checkpoint.formats.reader import Reader
from vendor_layers.checkpoint.formats.stored import Contents, Stored
from vendor_layers.checkpoint.formats.values import Values, dtype_of, layout_of
from vendor_layers.errors import CheckpointError


@dataclass(frozen=True)
class Update:
    """`scale * down @ up`, added to the columns from `start` on. They may be stacks.

    If it `is_transposed`, the weight is `[out, in]`, as a router's is.
    """

    down: Stored
    up: Stored
    scale: float
    start: int
    is_transposed: bool = False


@dataclass(frozen=True)
class MergedWeight:
    """Tied weights share `stored`, but each layer has its own adapters."""

    stored: Stored
    updates: tuple[Update, ...] = ()

    @property
    def dtype(self) -> str:
        dtype = dtype_of(self.stored)
        return "float32" if self.updates and dtype != "float64" else dtype

    def need(self, name: str) -> TensorRequest:
        stored, layout = self.stored, layout_of(self.stored)
        is_linear = stored.is_linear
        # Version 1 does not record it. An embedding is neither split nor named like this.
        if is_linear is None and (layout.axis == 1 or name.endswith("_proj.weight")):
            is_linear = True
        return TensorRequest([name], layout, is_linear)

    def read(self, reader: Reader, expert: int | None = None) -> np.ndarray:
        """All of it, or one matrix of a stack."""

        def whole(stored: Stored) -> np.ndarray:
            return convert(Values(reader, stored, expert).whole(), dtype_of(stored), self.dtype)

        values = whole(self.stored)
        for update in self.updates:
            product = whole(update.down) @ (whole(update.up) * update.scale)
            upright = values.T if update.is_transposed else values
            upright[..., update.start : update.start + product.shape[-1]] += product
        return values


def weights_of(contents: Contents) -> dict[str, MergedWeight]:
    """By each of their names. Scales and the adapters' factors are not among them."""
    tensors = contents.tensors["model"]
    named = tensors | {a: tensors[name] for a, name in contents.aliases.items() if name in tensors}
    helpers = {n for s in tensors.values() if s.encoding for n in s.encoding["tensors"].values()}
    updates: dict[str, list[Update]] = defaultdict(list)
    for name, adapter in contents.adapters.items():
        helpers.update(adapter["tensors"])
        try:
            for layer in adapter["layers"]:
                factors = named[layer["down"]], named[layer["up"]]
                place = int(layer["start"]), bool(layer.get("transposed"))
                update = Update(*factors, float(layer["scale"]), *place)
                _require_fit(layout_of(named[layer["weight"]]).shape, update)
                updates[layer["weight"]].append(update)
        except (KeyError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"The adapter {name} in {contents.folder} cannot be merged: {error!r}. Load the "
                "checkpoint into its model, and export that."
            ) from error
    return {
        name: MergedWeight(stored, tuple(updates[name]))
        for name, stored in named.items()
        if stored.name not in helpers
    }


def _require_fit(shape: tuple[int, ...], update: Update) -> None:
    down, up = update.down.layout.shape, update.up.layout.shape
    *stack, rows, columns = shape[::-1] if update.is_transposed else shape
    fits = len(down) == len(up) == len(shape)
    fits = fits and (down[:-1], up[:-1]) == ((*stack, rows), (*stack, down[-1]))
    if not (fits and 0 <= update.start <= columns - up[-1]):
        raise ValueError(f"{update.down.name} does not fit its weight")
