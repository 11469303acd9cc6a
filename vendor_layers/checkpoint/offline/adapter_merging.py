"""A peft adapter added to its published base model, one tensor at a time and without Paddle."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vendor_layers.checkpoint.formats import conflicts, peft_format
from vendor_layers.checkpoint.formats.dtypes import FLOATS, convert
from vendor_layers.checkpoint.formats.huggingface.folder import parts_of
from vendor_layers.checkpoint.formats.naming import Naming, TensorRequest, is_computed, is_head
from vendor_layers.checkpoint.formats.reader import Reader
from vendor_layers.checkpoint.formats.stored import Stored, some
from vendor_layers.checkpoint.formats.values import Values
from vendor_layers.checkpoint.offline.exporting import Export, ExportOptions, read_template
from vendor_layers.checkpoint.offline.merged import MergedWeight
from vendor_layers.core.layout import Layout
from vendor_layers.errors import CheckpointError

_HEAD = "lm_head.weight"


@dataclass(frozen=True, eq=False)
class _PublishedWeight(MergedWeight):
    """It lies as in the base model. `values` replace the stored ones, and `factors` are added."""

    values: np.ndarray | None = None
    factors: tuple[np.ndarray, np.ndarray] | None = None

    __eq__, __hash__ = object.__eq__, object.__hash__  # arrays have no truth value

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.layout.shape if self.values is None else self.values.shape

    @property
    def dtype(self) -> str:
        is_changed = self.values is not None or self.factors is not None
        return "float32" if is_changed and self.stored.dtype != "float64" else self.stored.dtype

    def need(self, name: str) -> TensorRequest:
        return TensorRequest([name], Layout(self.shape), False)

    def read(self, reader: Reader, expert: int | None = None) -> np.ndarray:
        if self.values is None:
            values = convert(Values(reader, self.stored).whole(), self.stored.dtype, self.dtype)
        else:
            values = self.values.astype(self.dtype)
        if self.factors is not None:
            values += self.factors[0] @ self.factors[1]
        return values if expert is None else values[expert]


def export_of_adapter(path: Path, options: ExportOptions) -> Export:
    """The plan that writes what peft computes with this adapter on the base `options.like`."""
    merging = _Merging(path, options)
    plain = dataclasses.replace(options, rename=None, transpose=None)
    work = Export(merging.base, plain, dict(merging.weights))
    work.warnings += merging.warnings
    return work


class _Merging:
    def __init__(self, path: Path, options: ExportOptions) -> None:
        self._path, self._adapter = path, peft_format.read(path)
        self.base, self.warnings = read_template(options.like), []
        conflicts.require_one_set(self.base)
        tensors, others = self.base.tensors["model"], self._adapter.others
        self.weights = {name: _PublishedWeight(stored) for name, stored in tensors.items()}
        modules = {module.weight: module for module in self._adapter.modules}
        needs = {
            name: TensorRequest([name], Layout(m.shape), not (m.is_embedding or m.is_stack))
            for name, m in modules.items()
        }
        wholes = {n: TensorRequest([n], Layout(array.shape), False) for n, array in others.items()}
        every = [*needs.values(), *wholes.values()]
        self._naming = Naming(self.base, every, options.rename, options.transpose)
        if "quantization_config" in self.base.config:
            raise CheckpointError(
                f"{options.like} is quantised. Give --like the folder of the unquantised model."
            )
        # A tied table that peft loads in place comes first, since it is the head's too.
        order = sorted(wholes, key=self._adapter.replaced.__contains__)
        placed = {name for name in order if self._replace(wholes[name])}
        placed |= {name for name in needs if self._add(needs[name], modules[name])}
        # `lora.save` may write a fused layer both whole and by parts.
        placed |= {part for name in placed for part in parts_of(name)}
        left = {*needs, *wholes} - placed
        left -= {name for name in left if is_computed(name) or placed.intersection(parts_of(name))}
        if left:
            message = f"{options.like} has no place for {some(sorted(left))} of {path}"
            if options.strict or not placed:
                raise CheckpointError(f"{message}. Give --like the model that was adapted.")
            self.warnings.append(f"{message}, which are left out.")

    def _find(self, need: TensorRequest) -> tuple[str, bool] | None:
        """Its name among the weights, and whether it lies transposed there."""
        name, is_fused = need.names[0], bool(parts_of(need.names[0]))
        if is_fused and any(
            stored.endswith(parts_of(name)[0].partition(".")[2]) for stored in self.weights
        ):
            return None  # the base model has its parts
        for source in self._naming.sources(need):
            if source.parts == (source.stored,) and source.stored.dtype in FLOATS:
                name = name if source.is_by_tie and is_head(name) else source.stored.name
                self.weights.setdefault(name, _PublishedWeight(source.stored))
                return name, source.is_transposed
        return None

    def _misfit(self, name: str, shape: tuple[int, ...]) -> CheckpointError:
        return CheckpointError(
            f"{self._path} is for a {name} of shape {list(shape)}, but {self.base.folder} has "
            f"{list(self.weights[name].shape)}. Give --like the model that was adapted."
        )

    def _replace(self, need: TensorRequest) -> bool:
        if (found := self._find(need)) is None:
            return False
        names, values = [found[0]], self._adapter.others[need.names[0]]
        stored: Stored = self.weights[found[0]].stored
        tables = self._naming.tables
        is_table = stored in tables or is_head(stored.name)  # tokens may have been added
        if values.shape[is_table:] != stored.layout.shape[is_table:]:
            raise self._misfit(found[0], values.shape)
        if (
            stored in tables
            and self._naming.is_tied
            and need.names[0] not in self._adapter.replaced
        ):
            names += [table.name for table in tables]
            names += [_HEAD] * (not any(map(is_head, names)))
        for name in names:
            own = self.weights[name].stored if name in self.weights else stored
            self.weights[name] = _PublishedWeight(own, values=values)
        return True

    def _add(self, need: TensorRequest, module: peft_format.Module) -> bool:
        down, up = module.down, module.up * module.scale
        if module.is_stack:
            return self._add_to_experts(need, down, up)
        if (found := self._find(need)) is not None:
            self._add_product(*found, down, up)
        return found is not None

    def _add_to_experts(self, need: TensorRequest, down: np.ndarray, up: np.ndarray) -> bool:
        if not (sources := self._naming.sources(need)):
            return False
        source = sources[0]
        self._naming.require_fit(need, source)
        if source.parts == (source.stored,):
            self._add_product(source.stored.name, source.is_transposed, down, up)
            return True
        for part, piece in zip(source.parts, source.stored.pieces, strict=True):
            expert, columns = piece.ranges[0][0], slice(*piece.further[0][1][0])
            self._add_product(part.name, source.is_transposed, down[expert], up[expert][:, columns])
        return True

    def _add_product(
        self, name: str, is_transposed: bool, down: np.ndarray, up: np.ndarray
    ) -> None:
        left, right = (up.swapaxes(-1, -2), down.swapaxes(-1, -2)) if is_transposed else (down, up)
        if (shape := (*left.shape[:-1], right.shape[-1])) != self.weights[name].shape:
            raise self._misfit(name, shape)
        self.weights[name] = dataclasses.replace(self.weights[name], factors=(left, right))
