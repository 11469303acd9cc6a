"""`forward` for the LoRA layers of PaddleNLP and PaddleFormers.

Their base classes are fixed at import and their own `forward` calls Paddle directly, so replacing
the linear classes does not reach them. The frozen weight takes the same path as in our layers. The
adapters are too narrow for a fused collective, and only their rank-wide product is communicated.
"""

from __future__ import annotations

from typing import Any

from paddle import Tensor

from vendor_layers.backend import Refusal
from vendor_layers.integrations.common import Function, fall_back, in_dynamic_mode
from vendor_layers.layers import PORTABLE
from vendor_layers.mesh import collectives
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.parallel.tensor import functional, regions
from vendor_layers.resolver import resolve

_OTHER_PARAMETERS = Refusal(
    "a LoRA layer was given another weight or bias than the vendor's layer that it adapts",
    "Change parameters with set_value, or before applying LoRA.",
)


def keep_vendor_layer(base: Any, adapted: Any) -> None:
    """LoRA discards the layer that it adapts. If that is a vendor's own class, keep its product."""
    backend = resolve().backend
    built: Any = type(base)
    portable: Any
    for name, portable in PORTABLE.items():
        if built.forward is not portable.forward and built is backend.layer(name, portable):
            vars(adapted)["_vendor_layer"] = base  # not a sublayer: it shares the parameters


def _vendor_product(layer: Any, x: Tensor) -> Tensor | None:
    base = vars(layer).get("_vendor_layer")
    if base is None:
        return None
    if base.weight is not layer.weight or base.bias is not layer.bias:
        fall_back(type(base).__name__, _OTHER_PARAMETERS)
        return None
    base.training = layer.training
    return base.forward(x)


def _adapts(layer: Any) -> bool:
    return not (layer.merged or layer.disable_lora)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.local_linear(resolve(), x, weight, bias)


def _down(layer: Any, x: Tensor) -> Tensor:
    return _product(layer.lora_dropout(x), layer.lora_A)


def _up(layer: Any, narrow: Tensor) -> Tensor:
    return _product(narrow * layer.scaling, layer.lora_B)


@in_dynamic_mode
def dense_wrapper(original: Function, layer: Any, input: Tensor, *_: Any, **__: Any) -> Tensor:
    # PaddleFormers has none of the three variants.
    if getattr(layer, "pissa", False) and not layer.apply_pissa:
        layer.pissa_init(layer.r)
        layer.apply_pissa = True
    out = _vendor_product(layer, input)
    if out is None:
        out = _product(input, layer.weight, layer.bias)
    if not _adapts(layer):
        return out
    if getattr(layer, "use_mora", False):
        return out + layer._apply_mora(layer.lora_dropout(input))
    narrow = _down(layer, input)
    # PaddleNLP's quick path leaves the mixer out.
    if getattr(layer, "lora_use_mixer", False) and not layer.use_quick_lora:
        narrow = _product(narrow, layer.lora_AB)
    return out + _up(layer, narrow)


def _column(layer: Any, x: Tensor, sequence_parallel: bool) -> Tensor:
    peers = ParallelGroup(layer.model_parallel_group)
    lengths: tuple[int, ...] = ()
    if sequence_parallel and peers.degree > 1:
        lengths = peers.shares("sequence", functional.sequence_length_of(x))

    def finished(features: Tensor) -> Tensor:
        if not layer.gather_output:
            return features
        return regions.gather_from_tensor_model_parallel_region(features, peers.group)

    def adapter() -> Tensor:
        narrow = _down(layer, x)
        if lengths:
            return _up(layer, collectives.all_gather_rows(narrow, peers.comm, lengths))
        return _up(layer, regions.copy_to_tensor_model_parallel_region(narrow, peers.group))

    out = _vendor_product(layer, x)
    if out is not None:  # already gathered
        return out + finished(adapter()) if _adapts(layer) else out
    if peers.degree == 1:
        out = _product(x, layer.weight, layer.bias)
    else:
        out = functional.column_linear(peers, x, layer.weight, layer.bias, lengths=lengths)
    return finished(out + adapter() if _adapts(layer) else out)


def _row(layer: Any, x: Tensor, sequence_parallel: bool) -> Tensor:
    peers = ParallelGroup(layer.model_parallel_group)
    out = _vendor_product(layer, x)
    if not layer.input_is_parallel:
        x = regions.scatter_to_tensor_model_parallel_region(x, peers.group)
    if out is None and peers.degree == 1:
        out = _product(x, layer.weight, layer.bias)
    elif out is None:
        out = functional.row_linear(
            peers, x, layer.weight, layer.bias, sequence_parallel=sequence_parallel
        )
    if not _adapts(layer):
        return out
    if sequence_parallel:
        narrow = regions.reduce_scatter_to_sequence_parallel_region(_down(layer, x), peers.group)
    else:
        narrow = regions.reduce_from_tensor_model_parallel_region(_down(layer, x), peers.group)
    return out + _up(layer, narrow)


@in_dynamic_mode
def column_wrapper(original: Function, layer: Any, input: Tensor) -> Tensor:
    return _column(layer, input, sequence_parallel=False)


@in_dynamic_mode
def column_sequence_wrapper(original: Function, layer: Any, x: Tensor) -> Tensor:
    return _column(layer, x, sequence_parallel=True)


@in_dynamic_mode
def row_wrapper(original: Function, layer: Any, x: Tensor) -> Tensor:
    return _row(layer, x, sequence_parallel=False)


@in_dynamic_mode
def row_sequence_wrapper(original: Function, layer: Any, x: Tensor) -> Tensor:
    return _row(layer, x, sequence_parallel=True)
