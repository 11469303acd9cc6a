"""Finds the layers of a model that can be quantised, and replaces their weights."""

from __future__ import annotations

import dataclasses
import fnmatch
import functools
import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from vendor_layers.checkpoint.formats.dtypes import STORAGE, convert
from vendor_layers.core import quant_formats
from vendor_layers.core.layout import Layout, Shard
from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.layers import PORTABLE, conversion, direct_use
from vendor_layers.layers.expert_parts import STACKS, ExpertLinear, ExpertPart, StackedExperts
from vendor_layers.mesh import collectives
from vendor_layers.mesh.initialization import split_over
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.mesh.records import ENCODING, copy_marks, declare_shard, declare_splits, set_mark
from vendor_layers.paddle_internals import layers, lazy
from vendor_layers.paddle_internals.groups import Group
from vendor_layers.paddle_internals.parameters import Parameter, parameter_table
from vendor_layers.paddle_internals.storage import host_array
from vendor_layers.parallel.expert.quantized_stack import StackEncoding
from vendor_layers.parallel.tensor.adapters import EMBEDDINGS, weight_shard
from vendor_layers.parallel.tensor.functional import QUANTISED
from vendor_layers.parallel.tensor.matmuls import require_dtype
from vendor_layers.parallel.tensor.quantized_weight import Encoding, Lines, encoding_of
from vendor_layers.resolver import resolve
from vendor_layers.tensors.dtypes import dtype_name
from vendor_layers.tensors.views import contiguous

_WEIGHT = "weight"


def quantize(model: nn.Layer, kind: str, *, skip: str | Iterable[str] = ()) -> nn.Layer:
    """Freeze the weights of `model`'s linear layers, embeddings and experts, in a smaller form.

    It works in place, and every rank must call it. A model that was built under `paddle.LazyGuard`
    stays lazy, so `checkpoint.load` then fills it without ever holding its float32 weights.

    Args:
        kind: "bfloat16"; "int8", with a scale for each output feature or token; or bitsandbytes'
            "nf4", with one for each 64 values.
        skip: Shell patterns for the names of layers to leave alone, with all that is inside them
            or tied to them.

    Returns:
        `model`.
    """
    if kind not in quant_formats.KINDS:
        raise UsageError(f"quantize takes one of {', '.join(quant_formats.KINDS)}, not {kind!r}.")
    if kind == "bfloat16":
        require_dtype(resolve(), kind)
    conversion.require_changeable(model, "quantize")
    named = list(conversion.named_layers(model))
    chosen = _chosen(named, [skip] if isinstance(skip, str) else [*skip])
    replacements = [(layer, _replacement(name, layer, kind)) for layer, name in chosen.items()]
    weights = [getattr(layer, leaf) for layer in chosen for leaf in _leaves(layer)]
    direct_use.require_visible(named, weights, "quantize")
    for layer, replacement in replacements:
        for leaf in _leaves(layer):
            if encoding_of(getattr(layer, leaf)) is None:
                _encode(layer, leaf, kind)
        if replacement is not None:
            conversion.become(layer, replacement)
        lazy.keep_dtypes(layer)
        layer.is_quantized = True
    direct_use.watch(named, weights)
    return model


def _leaves(layer: nn.Layer) -> Sequence[str]:
    """The names of its weights that can be quantised. A router's is small, and decides much."""
    if isinstance(layer, StackedExperts):
        return STACKS
    return [_WEIGHT] * isinstance(layer, (*conversion.LINEARS, *EMBEDDINGS, ExpertLinear))


def _chosen(named: list[tuple[str, nn.Layer]], skip: list[str]) -> dict[nn.Layer, str]:
    kept: set[int] = set()
    for pattern in skip:
        matching = [layer for name, layer in named if fnmatch.fnmatchcase(name, pattern)]
        if not matching:
            raise conversion.no_match("skip", pattern, [name for name, _ in named])
        kept |= {id(parameter) for layer in matching for parameter in layer.parameters()}
    chosen = {
        layer: name or "The model"
        for name, layer in named
        if any(id(getattr(layer, leaf)) not in kept for leaf in _leaves(layer))
    }
    if not chosen:
        raise UsageError("The model has no linear layer or embedding for quantize to change.")
    return chosen


def _replacement(name: str, layer: Any, kind: str) -> nn.Layer | None:
    """One of our layers, if this one cannot multiply by codes."""
    earlier = [found for leaf in _leaves(layer) if (found := encoding_of(getattr(layer, leaf)))]
    for other in {found.kind for found in earlier} - {kind}:
        raise UsageError(
            f"{name} is {other} already, and a second rounding would add to the first. "
            f"Build the model again and quantize it to {kind}, or name the layer in skip=."
        )
    if isinstance(layer, ExpertPart):
        return None
    weight, shard = layer.weight, weight_shard(layer)
    if not earlier and (weight.is_dist() or (shard.layout.axis == 0 and len(shard.ranges) > 1)):
        raise UnsupportedError(f"{name} has a split that quantize cannot follow. Name it in skip=.")
    own: Any = next((p for p in PORTABLE.values() if isinstance(layer, p)), None)
    if (own is not None and type(layer).forward is own.forward) or "_twin" in vars(layer):
        return None
    if conversion.is_plain_linear(layer):
        if type(layer) is not nn.Linear:
            resolve().fallbacks.record("Linear", QUANTISED)
        return conversion.linear_like(layer)
    if conversion.is_plain_embedding(layer):
        return conversion.embedding_like(layer, ParallelGroup.alone().group)
    if type(layer) is getattr(layers, type(layer).__name__, None):
        return _like_fleets(layer, shard)
    raise UnsupportedError(
        f"{name} is a {type(layer).__name__} with options or code of its own, which would not "
        "know a quantised weight. Name it in skip=."
    )


def _like_fleets(layer: Any, shard: Shard) -> nn.Layer:
    ours = PORTABLE[type(layer).__name__]
    options = {
        "has_bias": getattr(layer, "bias", None) is not None,
        "gather_output": getattr(layer, "gather_output", None),
        "input_is_parallel": getattr(layer, "input_is_parallel", None),
        "mp_group": layer.model_parallel_group,
    }
    taken = inspect.signature(ours).parameters
    options = {key: value for key, value in options.items() if key in taken}
    return conversion.blueprint(ours, *shard.layout.shape, **options)


def _encode(layer: nn.Layer, leaf: str, kind: str) -> None:
    weight, group = getattr(layer, leaf), getattr(layer, "model_parallel_group", None)
    is_transposed = kind != quant_formats.BFLOAT16 and not isinstance(layer, EMBEDDINGS)
    encoding: Encoding
    if isinstance(layer, StackedExperts):
        encoding = StackEncoding(kind, layer.shard_of(leaf), weight.dtype, is_transposed)
    else:
        encoding = Encoding(kind, weight_shard(layer), weight.dtype, is_transposed)
        declare_shard(weight, encoding.shard, group)
    if kind != quant_formats.BFLOAT16:
        encoding.scales = _scales(encoding, weight, group)
        # First, since an optimizer gives its learning rate the dtype of the first parameter.
        table = parameter_table(layer)
        others = {name: table.pop(name) for name in list(table)}
        table.update({f"{leaf}_scales": encoding.scales} | others)
    weight.clear_gradient(False)
    weight.stop_gradient = True
    set_mark(weight, ENCODING, encoding)
    if lazy.is_lazy(weight):
        start = functools.partial(_draw_and_fill, lazy.initializer_of(weight), group)
        lazy.replace_shape(weight, encoding.codes_shape, quant_formats.DTYPES[kind])
        lazy.initialize_later(weight, start)
    else:
        _fill(weight, weight.detach(), group)


def _scales(encoding: Encoding, weight: Tensor, group: Group | None) -> Tensor:
    scales = Parameter(list(encoding.scales_shape), paddle.float32, trainable=False)
    lazy.initialize_later(scales, lambda *_: None)  # its weight fills it
    copy_marks(scales, weight)
    rows = encoding.rows_shard
    shape = *rows.layout.shape[:-1], encoding.scales_shape[-1]
    cuts = [
        Shard(dataclasses.replace(cut.layout, shape=shape), cut.degree, cut.rank, cut.over)
        for cut in rows.cuts
        if cut.layout.axis not in (None, len(shape) - 1)
    ]
    if isinstance(encoding, StackEncoding):
        declare_splits(scales, [split_over(cut.over, cut.layout) for cut in cuts])
    else:
        declare_shard(scales, cuts[0] if cuts else Shard(Layout(shape)), group)
    return scales


def _draw_and_fill(initializer: Any, group: Group | None, weight: Tensor, block: Any) -> None:
    encoding = getattr(weight, ENCODING)
    drawn = Parameter(list(encoding.shard.shape), encoding.dtype)
    with lazy.lazily(False):
        initializer(drawn, block)
    _fill(weight, drawn.detach(), group)


def _fill(weight: Tensor, values: Tensor, group: Group | None) -> None:
    encoding = getattr(weight, ENCODING)
    if encoding.kind == quant_formats.BFLOAT16:
        rounded = convert(_on_host(values), dtype_name(values.dtype), "bfloat16")
        lazy.replace_values(weight, paddle.to_tensor(rounded))
    elif isinstance(encoding, StackEncoding):
        first, matrix = encoding.experts.start, encoding.matrix
        arrays = encoding.encode_each(lambda expert: _lines(matrix, values[expert - first], group))
        encoding.assign(weight, *arrays)
    else:
        encoding.assign(weight, *encoding.encode(_lines(encoding, values, group)))


def _on_host(values: Tensor) -> np.ndarray:
    storage = STORAGE[dtype_name(values.dtype)]
    if 0 in values.shape:
        return np.empty(values.shape, storage)
    return host_array(contiguous(values), storage)


def _lines(encoding: Encoding, values: Tensor, group: Group | None) -> Lines:
    """A weight whose scales depend on other ranks' values is gathered, one weight at a time."""
    shard, spans = encoding.shard, encoding.spans(0)
    rows, width = encoding.rows_shard.layout.shape
    spans_rows = encoding.kind == quant_formats.NF4 and width % quant_formats.BLOCK
    if shard.is_split and (spans_rows or encoding.rows_shard.layout.axis == 1):
        values = collectives.gather_shards(
            values, ParallelGroup(group).comm, shard, shard.layout.axis or 0
        )
        spans = ((0, rows),)
    held = _on_host(values).T if encoding.is_transposed else _on_host(values)

    def lines(start: int, stop: int) -> np.ndarray:
        place = sum(min(max(start - first, 0), end - first) for first, end in spans)
        return convert(held[place : place + stop - start], dtype_name(values.dtype), "float32")

    return lines
