"""A parameter's one record, and its translation to and from Paddle's and Megatron's attributes.

Paddle, its libraries and users read and set those attributes, so every reading takes them in.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from paddle import Tensor

from vendor_layers.core.layout import Layout, Shard
from vendor_layers.errors import UsageError
from vendor_layers.mesh.axes import BATCH_AXES, CONTEXT, EXPERT, PARTS, TENSOR
from vendor_layers.mesh.parallel_group import Membership
from vendor_layers.mesh.portion import Portion
from vendor_layers.paddle_internals.groups import Group
from vendor_layers.paddle_internals.parameters import Parameter, pickled_group, reduced

_RECORD = "vendor_record"
_MEGATRON_DEFAULTS = {"tensor_model_parallel": False, "partition_dim": -1, "partition_stride": 1}
_PADDLE_MARKS = ("is_distributed", "split_axis", "is_firstly_shared", "no_sync", "expert")
# Attributes of a weight: how it is quantised, why `parallel_matmul` must not use it, and whether
# that has.
ENCODING, NOT_A_HEAD, USED_AS_HEAD = "vendor_encoding", "vendor_not_a_head", "vendor_used_as_head"
TRAINED = "vendor_trained"  # beside an adapter, in the run whose checkpoint has filled it
_WEIGHT_MARKS = frozenset({ENCODING, NOT_A_HEAD, USED_AS_HEAD, TRAINED})
# How much a split's layout can be trusted.
DECLARED, TAKEN_AS_EVEN, UNKNOWN = "declared", "taken as even", "unknown"


@dataclass(frozen=True)
class Split:
    """A shard along one axis of the mesh, or over a group that stands in for that axis."""

    axis: str
    shard: Shard
    group: Group | None
    origin: str = DECLARED


@dataclass(frozen=True)
class Tie:
    """The pipeline stages that each hold a copy of a parameter, and their one name for it."""

    name: str
    group: Group


def local_shape(shards: Sequence[Shard]) -> tuple[int, ...]:
    """What is left of a tensor after several splits."""
    return tuple(map(min, zip(*[shard.shape for shard in shards], strict=True)))


@dataclass(frozen=True)
class Record:
    """Along an axis that none of these names, every rank has the same values and gradient.

    Attributes:
        splits: Where it is split, each along another of its axes. Every layout has the whole
            shape, and is kept at degree 1 too, for checkpoints.
        summed, averaged: The axes over which its gradient is completed. An axis stands for those
            of its parts that the parameter is not split over.
        distinct: The axes along which ranks hold different parameters, as they do experts.
        is_synchronised: Whether its copies are to start out equal.
        tie: The stages between which its gradient is summed.
        is_staged: Whether the rest of its model is on other pipeline stages.
        is_first_copy: False if an earlier pipeline stage holds it too.
        is_clipped: Whether it counts in a norm, and is scaled by one.
        declared_by_user: Whether its parts were stated, through `mpu` or by `retrofit()`.
        is_known_whole: Whether it is certain to be no undeclared shard, as in a model built dense.
        foreign_rule: What another library has marked it with, if we cannot follow that.
        has_reducer: Whether a `GradientReducer` completes its gradient.
        portion: What this rank keeps of it, under `group_sharded_parallel`.
    """

    splits: tuple[Split, ...] = ()
    summed: frozenset[str] = frozenset({CONTEXT})
    averaged: frozenset[str] = frozenset(BATCH_AXES)
    distinct: frozenset[str] = frozenset()
    is_synchronised: bool = True
    tie: Tie | None = None
    is_staged: bool = False
    is_first_copy: bool = True
    is_clipped: bool = True
    declared_by_user: bool = False
    is_known_whole: bool = False
    foreign_rule: str = ""
    has_reducer: bool = False
    portion: Portion | None = None

    @property
    def real_splits(self) -> list[Split]:
        return [split for split in self.splits if split.shard.is_split]

    @property
    def axes(self) -> set[str]:
        """Those that it is split or summed over."""
        return {split.axis for split in self.real_splits} | self.summed

    def __deepcopy__(self, memo: dict[int, Any]) -> Record:
        return self  # a group cannot be copied


_WHOLE = Record()


def _stored(tensor: Tensor) -> Record:
    return getattr(tensor, _RECORD, _WHOLE)


def record_of(tensor: Tensor, group: Group | None = None, usual_axis: int | None = None) -> Record:
    """`group` and `usual_axis` are those of its layer, which Paddle's attributes leave out."""
    record, splits = _stored(tensor), _splits(tensor, group, usual_axis)
    found: dict[str, Any] = {} if splits is record.splits else {"splits": splits}
    if getattr(tensor, "sequence_parallel", False) and not any(s.shard.is_split for s in splits):
        found["summed"] = record.summed | {TENSOR}
    if getattr(tensor, "no_sync", False) and not _is_split_over(splits, EXPERT):
        found["summed"] = found.get("summed", record.summed) - {CONTEXT}
        found |= {"averaged": frozenset(), "distinct": frozenset({*BATCH_AXES, CONTEXT})}
        found["is_synchronised"] = False
    # A head's replica has this mark too, but its layout says which rank counts it.
    has_replicas = any(split.shard.has_replicas for split in splits)
    if not getattr(tensor, "is_firstly_shared", True) and not has_replicas:
        found["is_first_copy"] = False
    if not getattr(tensor, "need_clip", True):
        found["is_clipped"] = False
    if isinstance(color := getattr(tensor, "color", None), dict) and color.get("group"):
        found["foreign_rule"] = 'a color["group"]'
    return replace(record, **found) if found else record


def _is_split_over(splits: Sequence[Split], *axes: str) -> bool:
    return any(split.axis in axes and split.shard.is_split for split in splits)


def _shape_of_values(tensor: Tensor) -> tuple[int, ...]:
    encoding = getattr(tensor, ENCODING, None)
    return tuple(tensor.shape) if encoding is None else encoding.shard.shape


def _splits(tensor: Tensor, group: Group | None, usual_axis: int | None) -> tuple[Split, ...]:
    stored = _stored(tensor).splits
    is_declared = stored and stored[-1].origin == DECLARED
    if is_declared and local_shape([split.shard for split in stored]) == _shape_of_values(tensor):
        return stored
    if not getattr(tensor, "is_distributed", False):
        return ()
    peers = Membership(group or (stored[0].group if stored else None))
    axis = getattr(tensor, "split_axis", usual_axis)
    if axis is None or not -tensor.ndim <= axis < tensor.ndim:
        flat = Layout((int(tensor.size) * peers.degree,), 0)
        return (Split(TENSOR, Shard(flat, peers.degree, peers.rank), peers.group, UNKNOWN),)
    return (Split(TENSOR, even_shard(tensor, axis, 1, peers), peers.group, TAKEN_AS_EVEN),)


def even_shard(tensor: Tensor, axis: int, parts: int, peers: Membership) -> Shard:
    shape = list(tensor.shape)
    if not -len(shape) <= axis < len(shape) or shape[axis] % parts:
        raise UsageError(f"Shape {shape} has no axis {axis} that holds {parts} equal part(s).")
    shape[axis] *= peers.degree
    layout = Layout(tuple(shape), axis % len(shape), (shape[axis] // parts,) * parts)
    return Shard(layout, peers.degree, peers.rank)


def splits_of(
    tensor: Tensor, group: Group | None = None, usual_axis: int | None = None
) -> tuple[Split, ...]:
    """Its record's splits, whose layouts must be known."""
    splits = _splits(tensor, group, usual_axis)
    for split in splits:
        if split.origin == UNKNOWN:
            raise UsageError(
                f"Parameter {tensor.name} is marked is_distributed but has no split_axis. Declare "
                "its split with mpu.set_tensor_model_parallel_attributes."
            )
    return splits


def shard_of(tensor: Tensor, group: Group | None = None, usual_axis: int | None = None) -> Shard:
    """For code that knows only the tensor axis: how `tensor` is split along it."""
    splits = splits_of(tensor, group, usual_axis)
    if others := [split.axis for split in splits if split.axis != TENSOR and split.shard.is_split]:
        raise UsageError(
            f"Parameter {tensor.name} is split over the {others[0]} axis, and this call takes "
            "only one that is whole or split over the tensor axis."
        )
    along = [split.shard for split in splits if split.axis == TENSOR]
    return along[0] if along else Shard(Layout(_shape_of_values(tensor)))


def says_how_it_is_split(tensor: Tensor) -> bool:
    """Every parameter does. A tensor computed from one does not, until it is given its marks."""
    return hasattr(tensor, "is_distributed")


def has_partial_gradient(parameter: Tensor) -> bool:
    return getattr(parameter, "sequence_parallel", False) or TENSOR in _stored(parameter).summed


def has_reducer(parameter: Tensor) -> bool:
    return _stored(parameter).has_reducer


def portion_of(parameter: Tensor) -> Portion | None:
    return _stored(parameter).portion


def splits_gradient(parameter: Tensor) -> bool:
    """Whether, outside backward, this rank has only a portion of its gradient."""
    return (portion := _stored(parameter).portion) is not None and portion.splits_gradient


def leaves_heads_to_reducer(parameter: Tensor) -> bool:
    """Otherwise its layer sums the gradients of replicated heads, while they are still whole."""
    return has_reducer(parameter) and not splits_gradient(parameter)


class _CopyWithMarks:
    """A parameter's own `__deepcopy__`. Paddle's drops the marks that its gradient depends on."""

    def __init__(self, parameter: Tensor) -> None:
        self._parameter = weakref.ref(parameter)

    def _original(self) -> Any:
        original: Any = self._parameter()
        if (portion := portion_of(original)) is not None and portion.is_run:
            raise UsageError(
                f"This rank keeps only a part of {original.name}. Copy the model before "
                "group_sharded_parallel, or write it with checkpoint.save."
            )
        return original

    def __call__(self, memo: dict[int, Any]) -> Tensor:
        original = self._original()
        twin = type(original).__deepcopy__(original, memo)
        copy_marks(twin, original)
        for name in _WEIGHT_MARKS & set(vars(original)):
            setattr(twin, name, copy.deepcopy(getattr(original, name), memo))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class _PickleWithMarks(_CopyWithMarks):
    """A parameter's own `__reduce_ex__`. Paddle's gives a bare tensor, or the codes alone."""

    def __call__(self, protocol: Any) -> Any:
        original = self._original()
        marks = _marks_to_copy(original)
        record = marks[_RECORD]
        marks[_RECORD] = replace(
            record,
            splits=tuple(replace(s, group=pickled_group(s.group)) for s in record.splits),
            tie=record.tie and replace(record.tie, group=pickled_group(record.tie.group)),
        )
        marks |= {name: getattr(original, name) for name in _WEIGHT_MARKS & set(vars(original))}
        return _unpickled, (*reduced(original), marks)


def _unpickled(build: Any, arguments: tuple[Any, ...], marks: dict[str, Any]) -> Tensor:
    parameter = build(*arguments)
    _set_marks(parameter, marks)
    return parameter


def _store(tensor: Tensor, record: Record) -> None:
    setattr(tensor, _RECORD, record)
    if isinstance(tensor, Parameter):
        tensor.__deepcopy__ = _CopyWithMarks(tensor)
        vars(tensor)["__reduce_ex__"] = _PickleWithMarks(tensor)


def set_mark(parameter: Tensor, name: str, value: object) -> None:
    """One of the three attributes of a weight, which its copies then have too."""
    _store(parameter, _stored(parameter))
    setattr(parameter, name, value)


def share_gradient_rules(parameter: Tensor, weight: Tensor) -> None:
    """For one that sees the same data as a weight does, such as a factor of its adapter."""
    if has_partial_gradient(weight) and not record_of(parameter).real_splits:
        mark_partial(parameter)
    for name in {"no_sync", "expert"} & set(vars(weight)):
        setattr(parameter, name, getattr(weight, name))


def declare_shard(
    tensor: Tensor, shard: Shard, group: Group | None, stated: tuple[int, int] | None = None
) -> None:
    """Record a split along the tensor axis. `stated` is a user's own `dim` and `stride`."""
    axis = shard.layout.axis
    splits = () if axis is None else (Split(TENSOR, shard, group),)
    _store(tensor, replace(_stored(tensor), splits=splits, declared_by_user=stated is not None))
    tensor.is_distributed = shard.is_split
    if shard.is_split:
        tensor.split_axis = axis
        if not any(shard.layout.owns(shard.degree, shard.rank)):
            tensor.is_firstly_shared = False  # so that fleet's clipping counts a replica once
    tensor.tensor_model_parallel = axis is not None
    derived = -1 if axis is None else axis, max(len(shard.layout.parts), 1)
    tensor.partition_dim, tensor.partition_stride = stated or derived


def declare_splits(tensor: Tensor, splits: Sequence[Split], summed: Sequence[str] = ()) -> None:
    """Record splits over any axes, and further axes over which its gradient is partial."""
    record = _stored(tensor)
    splits = tuple(split for split in splits if split.shard.layout.axis is not None)
    _store(tensor, replace(record, splits=splits, summed=record.summed.union(summed)))
    # These keep fleet's wrappers from copying one rank's shard to the others.
    tensor.is_distributed = _is_split_over(splits, TENSOR, *PARTS[TENSOR])
    if _is_split_over(splits, EXPERT):
        tensor.no_sync = True


def mark_partial(parameter: Tensor, partial: bool = True) -> None:
    if partial and record_of(parameter).real_splits:
        raise UsageError(
            f"{parameter.name} is split over the ranks, so its gradient is already "
            "complete. Mark only replicated parameters."
        )
    _store(parameter, _stored(parameter))
    parameter.sequence_parallel = partial


def mark_tied(parameter: Tensor, is_first_copy: bool, tie: Tie | None = None) -> None:
    record = _stored(parameter)
    _store(parameter, replace(record, tie=tie or record.tie, is_first_copy=is_first_copy))
    parameter.is_firstly_shared = is_first_copy


def declare_portion(parameter: Tensor, portion: Portion) -> None:
    _store(parameter, replace(_stored(parameter), portion=portion))


def mark_whole(parameter: Tensor) -> None:
    _store(parameter, replace(_stored(parameter), is_known_whole=True))


def mark_staged(parameter: Tensor) -> None:
    if not (record := _stored(parameter)).is_staged:
        _store(parameter, replace(record, is_staged=True))


def hand_to_reducer(parameter: Tensor, record: Record, sums_it: bool, is_staged: bool) -> None:
    """If the reducer sums it, Paddle's mark moves into the record, where no hook will see it."""
    stored = replace(
        _stored(parameter), splits=record.splits, is_staged=is_staged, has_reducer=True
    )
    if sums_it:
        stored = replace(stored, summed=stored.summed | {TENSOR})
        parameter.sequence_parallel = False
    _store(parameter, stored)


def _without_reducer(record: Record) -> Record:
    return replace(record, summed=record.summed - {TENSOR}, has_reducer=False)


def take_from_reducer(parameter: Tensor) -> None:
    if has_partial_gradient(parameter):
        parameter.sequence_parallel = True
    _store(parameter, _without_reducer(_stored(parameter)))


def _marks_to_copy(source: Tensor) -> dict[str, Any]:
    names = (*_MEGATRON_DEFAULTS, *_PADDLE_MARKS)
    marks = {name: getattr(source, name) for name in names if hasattr(source, name)}
    if has_partial_gradient(source):
        marks["sequence_parallel"] = True
    return marks | {_RECORD: replace(_without_reducer(_stored(source)), portion=None)}


def _set_marks(tensor: Tensor, marks: dict[str, Any]) -> None:
    _store(tensor, marks[_RECORD])
    for name, value in marks.items():
        setattr(tensor, name, value)


def copy_marks(destination: Tensor, source: Tensor) -> None:
    _set_marks(destination, _marks_to_copy(source))


def fill_in_megatron_marks(tensor: Tensor) -> None:
    defaults = dict(_MEGATRON_DEFAULTS)
    if getattr(tensor, "is_distributed", False):
        defaults.update(tensor_model_parallel=True, partition_dim=getattr(tensor, "split_axis", -1))
    for name, value in defaults.items():
        if not hasattr(tensor, name):
            setattr(tensor, name, value)
