"""Where the values that this rank holds lie in the whole parameter or activation."""

from __future__ import annotations

import math
from dataclasses import dataclass

import paddle
from paddle import Tensor, nn

from vendor_layers.checkpoint.live.model import describe
from vendor_layers.diagnostics.alignment import merging
from vendor_layers.diagnostics.alignment.fingerprints import Region, Span
from vendor_layers.errors import UsageError
from vendor_layers.mesh import axes
from vendor_layers.mesh.records import record_of


@dataclass(frozen=True)
class ParameterPlace:
    """`shape` is the whole one. Without `has_shape`, only its product is right."""

    region: Region
    shape: tuple[int, ...]
    has_shape: bool = True
    is_linear_weight: bool = False


def place_of(name: str, tensor: Tensor, layer: nn.Layer | None, is_fused: bool) -> ParameterPlace:
    """`is_fused` is for a library's layer whose parts may be split in either of two ways."""
    record, own = record_of(tensor), tuple(map(Span.whole, tensor.shape))
    mesh = axes.current_mesh()
    try:
        local = describe(name, tensor, layer)
    except UsageError:  # marked as split, but not along which axis
        shard = record.splits[0].shard
        region = Region(own, f"shard {shard.rank}", is_placed=False)
        return ParameterPlace(region, shard.layout.shape, has_shape=False)
    shape, cuts = local.shard.layout.shape, [cut for cut in local.shard.cuts if cut.is_split]
    spans, part = list(map(Span.whole, shape)), " ".join(str(cut.rank) for cut in cuts)
    for cut in cuts:
        axis = cut.layout.axis or 0
        spans[axis] = Span(shape[axis], cut.ranges, cut.layout.owns(cut.degree, cut.rank))
    if (copies := mesh.size(*record.distinct)) > 1:  # each rank has its own, under one name
        region = Region(tuple(spans), f"{part} of {mesh.rank(*record.distinct)}", is_placed=False)
        return ParameterPlace(region, (math.prod(shape) * copies,), has_shape=False)
    region = Region(tuple(spans), part, is_placed=not (is_fused and cuts))
    return ParameterPlace(region, shape, is_linear_weight=local.is_linear_weight)


def features(
    layer: nn.Layer, weight: ParameterPlace | None, width: int, is_input: bool
) -> Span | None:
    """The last axis of an input or output, which is split if the layer's weight is split there.

    Elsewhere it is taken to be whole. If it is not, its width differs from the other record's.
    """
    spans = weight.region.spans if weight else ()
    if weight is None or len(spans) not in (1, 2):
        return Span.whole(width)
    if is_input:
        candidates = spans[:1] if weight.is_linear_weight or len(spans) == 1 else ()
    else:  # a head that is tied to an embedding is transposed
        is_head = "Head" in type(layer).__name__ and not weight.is_linear_weight
        candidates = spans if is_head else spans[-1:]
    for span in candidates:
        if span.size == width < span.length:
            return span if weight.region.is_placed else None
    return Span.whole(width)


def coordinates() -> dict[str, int]:
    """Without fleet, each rank is taken to have a batch of its own."""
    mesh, rank = axes.current_mesh(), paddle.distributed.get_rank()
    if mesh.hybrid is None:
        return {merging.BATCH: rank}
    found = dict.fromkeys(merging.AXES, 0)
    for axis, size in reversed(mesh.dimensions().items()):
        rank, place = divmod(rank, size)
        ours = axis if axis in found else merging.BATCH
        found[ours] = found[ours] * size + place
    return found


def degrees() -> dict[str, int]:
    groups = axes.current_mesh().groups
    named = (*axes.AXES, axes.EXPERT, axes.TENSOR_Y)
    return {
        axis: groups[axis].nranks for axis in named if axis in groups and groups[axis].nranks > 1
    }
