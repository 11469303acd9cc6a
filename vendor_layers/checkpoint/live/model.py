"""A live model's tensors: their names, their splits, and their values as NumPy arrays."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor, nn

from vendor_layers.checkpoint.formats.copies import is_statistic
from vendor_layers.checkpoint.formats.dtypes import STORAGE
from vendor_layers.checkpoint.formats.fused import FUSED_NAME
from vendor_layers.checkpoint.formats.naming import TensorRequest
from vendor_layers.core.layout import Range, Shard
from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.mesh.axes import TENSOR_Y
from vendor_layers.mesh.records import Split, portion_of, record_of, shard_of, splits_of
from vendor_layers.paddle_internals import layers
from vendor_layers.paddle_internals.lazy import initialize_later, is_lazy
from vendor_layers.paddle_internals.storage import assign, has_value, host_array
from vendor_layers.parallel.tensor.adapters import Adapter, adapters_of
from vendor_layers.parallel.tensor.quantized_weight import Encoding, encoding_of
from vendor_layers.tensors.dtypes import dtype_name
from vendor_layers.tensors.views import contiguous
from vendor_layers.training import portions, stage_copies

# With the axis that each splits, which some of Paddle's own leave unsaid.
_LINEAR_LAYERS = {
    nn.Linear: None,
    layers.ColumnParallelLinear: 1,
    layers.RowParallelLinear: 0,
    layers.ColumnSequenceParallelLinear: 1,
    layers.RowSequenceParallelLinear: 0,
}
# PaddleNLP and PaddleFormers declare these as plain column layers, and halve each rank's output.
_HALVED = {"gate_up_fused_proj", "up_gate_proj"}
# Their other fused layers are split part by part in some families, and as one block in others.
_LIBRARY = re.compile(r"paddle(nlp|formers)\.")
_GROUPED_BY_HEAD = re.compile(r"(paddlenlp.*\.(llama|qwen2)|paddleformers.*\.ernie4_5)\.")
DECLARE_PARTS = (
    "Declare its equal parts with mpu.set_tensor_model_parallel_attributes(parameter, True, -1, "
    "parts) before both save and load; use 1 if it is grouped by head."
)


@dataclass
class LocalTensor:
    """A tensor on this rank. Tied weights are one tensor with several names.

    Attributes:
        window: If this rank has only a run of the flattened shard, and then padding: that run.
        has_unknown_parts: It is a library's fused layer, and fits only the saved degree.
        encoding: If it holds int8 or NF4 codes, how. `shard` is that of their values.
        adapter: The adapter whose first factor it is.
    """

    names: list[str]
    tensor: Tensor
    shard: Shard
    is_linear_weight: bool = False
    window: Range | None = None
    has_unknown_parts: bool = False
    encoding: Encoding | None = None
    adapter: Adapter | None = None

    @property
    def need(self) -> TensorRequest:
        return TensorRequest(self.names, self.shard.layout, self.is_linear_weight)

    @property
    def place(self) -> tuple[int, int, int]:
        """Its shard's number, and the run of that shard's elements that this holds."""
        return self.shard.number, *(self.window or (0, math.prod(self.shard.shape)))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shard.shape if self.window is None else (self.window[1] - self.window[0],)

    @property
    def fits_one_degree(self) -> bool:
        return self.has_unknown_parts and self.shard.is_split

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def dtype(self) -> str:
        name = dtype_name(self.tensor.dtype)
        if name not in STORAGE:
            raise UnsupportedError(f"{self.name} has dtype {name}, which safetensors cannot hold.")
        return name

    def peek(self) -> np.ndarray:
        """The values, perhaps in the tensor's own memory."""
        if 0 in self.shape:
            return np.empty(self.shape, STORAGE[self.dtype])
        if not has_value(held := portions.held_values(self.tensor)):
            raise UsageError(f"{self.name} has no value yet. Initialise the model before saving.")
        array = host_array(contiguous(held), STORAGE[self.dtype])
        return array if self.window is None else array[: self.shape[0]]

    def copy(self) -> np.ndarray:
        return (
            self.peek().copy()
            if portions.held_values(self.tensor).place.is_cpu_place()
            else self.peek()
        )

    def cut(self, shard: np.ndarray) -> np.ndarray:
        """What `set` takes, from all of this rank's shard."""
        if self.window is None:
            return shard
        run = shard.reshape(-1)[slice(*self.window)]
        return np.pad(run, (0, portions.held_values(self.tensor).shape[0] - run.size))

    def set(self, array: np.ndarray) -> None:
        if (held := portions.held_values(self.tensor)) is not self.tensor:
            for sharder in portions.sharders_of([self.tensor]):
                sharder.drop_copies()
            LocalTensor(self.names, held, self.shard).set(array)
            return
        if is_lazy(self.tensor):  # and so a later `initialize` leaves these values alone
            initialize_later(self.tensor, lambda *_: None)
        if not array.size:
            return
        if self.dtype.startswith("float8"):  # NumPy holds only its bits
            self.tensor.copy_(paddle.to_tensor(array).view(self.tensor.dtype), True)
        else:
            assign(self.tensor, array)


Describe = Callable[[], list[LocalTensor]]  # it runs where every rank hears of its faults


def tensors_of(model: nn.Layer) -> list[LocalTensor]:
    if not isinstance(model, nn.Layer):
        raise UsageError(
            f"Expected the model itself, a paddle.nn.Layer, not {type(model).__name__}. A state "
            "dict does not say how its tensors are split."
        )
    model = layers.unwrapped(model)
    owners: dict[int, nn.Layer] = {}
    for layer in model.sublayers(include_self=True):
        for parameter in layer.parameters(include_sublayers=False):
            owners.setdefault(id(parameter), layer)
    found: dict[int, LocalTensor] = {}
    for name, tensor in layers.named_tensors(model).items():
        if id(tensor) in found:
            found[id(tensor)].names.append(name)
        else:
            found[id(tensor)] = describe(name, tensor, owners.get(id(tensor)))
    for parameter in undeclared_fused_parameters(model):
        if id(parameter) in found:
            found[id(parameter)].has_unknown_parts = True
    return list(found.values())


def shared_uses(tensors: Sequence[LocalTensor]) -> dict[str, tuple[Sequence[int], bool]]:
    """For each tensor of a `SharedLayerDesc`: where this stage uses it, and if it trains it."""
    trained = {local.name for local in tensors if stage_copies.is_trained(local.tensor)}
    # A batch norm's statistics have no gradient. They change where its weight has one.
    layers_trained = {name.rpartition(".")[0] for name in trained}
    statistics = (local.name for local in tensors if is_statistic(local.name))
    trained |= {name for name in statistics if name.rpartition(".")[0] in layers_trained}
    uses = {local.name: stage_copies.uses_of(local.tensor) for local in tensors}
    return {name: (found, name in trained) for name, found in uses.items() if found}


def undeclared_fused_parameters(model: nn.Layer) -> Iterator[Tensor]:
    for parent in model.sublayers(include_self=True):
        home = type(parent).__module__
        if _LIBRARY.match(home) and not _GROUPED_BY_HEAD.match(home):
            for name, layer in parent.named_children():
                if FUSED_NAME.search(name) and name not in _HALVED:
                    parameters = layer.parameters(include_sublayers=False)
                    yield from (p for p in parameters if not _is_declared(p, layer))


def _is_declared(parameter: Tensor, layer: nn.Layer) -> bool:
    """An adapter's factor is, if it has the parts of a weight that is."""
    own, weight = record_of(parameter), record_of(getattr(layer, "weight", parameter))
    parts = [[split.shard.layout.parts for split in record.splits] for record in (own, weight)]
    return own.declared_by_user or (weight.declared_by_user and parts[0] == parts[1])


def _joined(splits: Sequence[Split]) -> Shard:
    """A 2-D layer's split over x comes first, since it is the one that a 1-D layer has too."""
    first, *further = [
        dataclasses.replace(split.shard, over=split.axis)
        for split in sorted(splits, key=lambda split: split.axis == TENSOR_Y)
    ]
    return dataclasses.replace(first, further=tuple(further))


def describe(name: str, tensor: Tensor, layer: nn.Layer | None) -> LocalTensor:
    if tensor.is_dist():
        raise UnsupportedError(
            f"{name} is a distributed tensor of Paddle's auto-parallel mode. Save and load that "
            "model with paddle.distributed.save_state_dict and load_state_dict."
        )
    kind = next((kind for kind in _LINEAR_LAYERS if isinstance(layer, kind)), None)
    is_linear = kind is not None or getattr(layer, "has_linear_weight", False)
    is_weight = is_linear and getattr(layer, "weight", None) is tensor
    usual_axis = None if kind is None else _LINEAR_LAYERS[kind] if is_weight else 0
    try:
        splits = splits_of(tensor, getattr(layer, "model_parallel_group", None), usual_axis)
    except UsageError as error:
        raise UsageError(f"The layout of {name} is unknown. {error}") from error
    shard = _joined(splits) if splits else shard_of(tensor)
    layout = shard.layout
    if _HALVED.intersection(name.split(".")[-2:]) and len(layout.parts) == 1:
        halves = dataclasses.replace(layout, parts=(layout.parts[0] // 2,) * 2)
        shard = Shard(halves, shard.degree, shard.rank)
    if layout.axis is None:
        shard = Shard(layout)
    # PaddleNLP's heads are not linear layers, but hold [in, out] like one.
    is_head = type(layer).__name__.endswith("LMHead") and not getattr(layer, "transpose_y", False)
    is_head &= not type(layer).__module__.startswith("paddleformers.")
    local = LocalTensor([name], tensor, shard, tensor.ndim == 2 and (is_weight or is_head))
    if (portion := portion_of(tensor)) is not None and portion.is_run:
        local.window = portion.window
    if (encoding := encoding_of(tensor)) is not None and encoding.scales is not None:
        local.encoding = encoding
    local.adapter = next((a for a in adapters_of(layer) if getattr(layer, a.down) is tensor), None)
    return local
