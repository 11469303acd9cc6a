"""Goes from a parameter to its layer, which Paddle does not record. It is slow."""

from __future__ import annotations

from typing import Any

from paddle import Tensor, nn

from vendor_layers.paddle_internals.autograd import all_objects


class Owners:
    """Every living parameter's layer, and every layer's parent."""

    def __init__(self) -> None:
        self._holders: dict[int, tuple[nn.Layer, str]] = {}
        for layer in (item for item in all_objects() if issubclass(type(item), nn.Layer)):
            fields = vars(layer)
            for table in (fields.get("_parameters", {}), fields.get("_sub_layers", {})):
                self._holders.update({id(held): (layer, name) for name, held in dict.items(table)})

    def layer_of(self, parameter: Tensor) -> nn.Layer | None:
        return self._holders.get(id(parameter), (None, ""))[0]

    def name_of(self, parameter: Tensor) -> str:
        """As in its model's `named_parameters`, followed by Paddle's own name for it."""
        path: dict[int, str] = {}
        held: Any = parameter
        while id(held) in self._holders and id(held) not in path:
            path[id(held)], held = self._holders[id(held)][::-1]
        return f"{'.'.join(reversed(path.values()))} ({parameter.name})" if path else parameter.name
