"""Finds the models that a script runs, and names their layers as on one rank."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from paddle import Tensor, nn

from vendor_layers.checkpoint.live.model import undeclared_fused_parameters
from vendor_layers.diagnostics.alignment.merging import PIPELINE
from vendor_layers.diagnostics.alignment.positions import ParameterPlace, coordinates, place_of
from vendor_layers.paddle_internals import recorded
from vendor_layers.paddle_internals.pipeline import PipelineLayer


@dataclass(eq=False)
class FoundModel:
    """An outermost layer that has parameters.

    Attributes:
        entry: The layer whose inputs are the data.
        takes_data: False on a later stage of a pipeline.
    """

    top: weakref.ref[nn.Layer]
    entry: LayerKey | None = None
    takes_data: bool = True
    is_trained: bool = False


class LayerKey(NamedTuple):
    """A model's own name depends on whether it is trained, which is known only later."""

    model: FoundModel | None
    path: str


@dataclass
class FoundLayer:
    """`place` is that of its entry in a pipeline.

    Attributes:
        is_glue: A pipeline's entry that bears the name of a layer which spans several entries.
    """

    key: LayerKey
    place: int | None = None
    is_glue: bool = False
    weight: ParameterPlace | None = None


@dataclass(eq=False)
class FoundParameter:
    key: LayerKey
    owner: FoundLayer
    tensor: weakref.ref[Tensor]
    place: ParameterPlace
    aliases: list[str] = field(default_factory=list)


class ModelIndex:
    """It keeps no layer or parameter alive."""

    def __init__(self) -> None:
        self.models: list[FoundModel] = []
        self.parameters: dict[LayerKey, FoundParameter] = {}
        self._layers: weakref.WeakKeyDictionary[nn.Layer, FoundLayer] = weakref.WeakKeyDictionary()
        self._by_id: dict[int, FoundParameter] = {}
        self._searched: set[type] = set()

    def layer(self, layer: nn.Layer, caller: FoundLayer | None) -> FoundLayer:
        """One that is part of no model, such as a loss, is named after its class."""
        # Searching is slow, and some scripts make a new loss layer in every step.
        is_new_kind = caller is None and type(layer) not in self._searched
        if layer not in self._layers and (is_new_kind or layer.parameters()):
            self._searched.add(type(layer))
            self.add(recorded.outermost_holder(layer))
        if (known := self._layers.get(layer)) is not None:
            return known
        model, path = caller.key if caller else (None, "")
        return FoundLayer(LayerKey(model, _joined(path, f"({type(layer).__name__})")))

    def parameter(self, tensor: Tensor) -> FoundParameter | None:
        found = self._by_id.get(id(tensor))
        return found if found is not None and found.tensor() is tensor else None

    def living(self) -> Iterator[tuple[FoundParameter, Tensor]]:
        pairs = ((found, found.tensor()) for found in list(self.parameters.values()))
        return ((found, tensor) for found, tensor in pairs if tensor is not None)

    def add(self, top: nn.Layer) -> None:
        """A model, or what has been added to one."""
        if not top.parameters():
            return
        model = next((model for model in self.models if model.top() is top), None)
        if model is None:
            is_first_stage = not coordinates().get(PIPELINE)
            self.models.append(model := FoundModel(weakref.ref(top), takes_data=is_first_stage))
        fused = set(map(id, undeclared_fused_parameters(top)))
        for layer, found in _walk(top, FoundLayer(LayerKey(model, "")), {}):
            if isinstance(layer, PipelineLayer):
                model.takes_data = recorded.is_first_stage(layer)
            owner = self._layers.setdefault(layer, found)
            for name, tensor in layer.named_parameters(include_sublayers=False):
                key = LayerKey(model, _joined(found.key.path, name))
                known = self.parameter(tensor) or self.add_parameter(
                    key, tensor, layer, owner, id(tensor) in fused
                )
                if key.path not in (known.key.path, *known.aliases) and known.key.model is model:
                    known.aliases.append(key.path)
                if name == "weight":
                    owner.weight = known.place

    def add_parameter(
        self,
        key: LayerKey,
        tensor: Tensor,
        layer: nn.Layer | None,
        owner: FoundLayer,
        is_fused: bool = False,
    ) -> FoundParameter:
        place = place_of(key.path, tensor, layer, is_fused)
        found = FoundParameter(key, owner, weakref.ref(tensor), place)
        self.parameters[key] = self._by_id[id(tensor)] = found
        return found

    def labels(self) -> dict[FoundModel | None, str]:
        """The first model that is trained has none, so its layers have their usual names."""
        ordered = sorted(self.models, key=lambda model: not model.is_trained)
        return {None: ""} | {m: f"(model {n})" * (n > 1) for n, m in enumerate(ordered, 1)}


def name_of(key: LayerKey, labels: dict[FoundModel | None, str]) -> str:
    return _joined(labels[key.model], key.path) or "(model)"


def _joined(*names: str) -> str:
    return ".".join(filter(None, names))


def _walk(
    layer: nn.Layer, found: FoundLayer, places: Mapping[nn.Layer, int]
) -> Iterator[tuple[nn.Layer, FoundLayer]]:
    """A model that has stages and no `PipelineLayer` gives its layers' `places` itself."""
    layer = recorded.without_wrappers(layer)
    if own_places := getattr(layer, "_pipeline_places", None):
        places = own_places()
    found.place = places.get(layer, found.place)
    yield layer, found
    model, path = found.key
    children = dict(layer.named_children())
    if isinstance(layer, PipelineLayer):
        entries, names = recorded.stage_entries(layer)
        for place, name, entry in entries:
            is_glue = not name or any(other.startswith(f"{name}.") for other in names)
            yield from _walk(
                entry, FoundLayer(LayerKey(model, _joined(path, name)), place, is_glue), places
            )
        children = {n: c for n, c in children.items() if not recorded.holds_entries(n)}
    for name, child in children.items():
        yield from _walk(
            child, FoundLayer(LayerKey(model, _joined(path, name)), found.place), places
        )
