"""Patches that build fleet's `PipelineLayer` alike wherever its stages are cut."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers.core.layout import even_sizes
from vendor_layers.errors import UsageError
from vendor_layers.mesh import records
from vendor_layers.mesh.axes import PIPELINE, current_mesh
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.mesh.random import seeded_for_layer
from vendor_layers.paddle_internals import pipeline, random
from vendor_layers.paddle_internals.autograd import keep_node
from vendor_layers.patching.wrappers import around
from vendor_layers.tensors.views import view
from vendor_layers.training import stage_copies
from vendor_layers.training.gradient_hooks import drop_tied_copy, hooks_of
from vendor_layers.training.gradients import FusedReduction, set_gradient
from vendor_layers.training.recompute import checkpoint

Function = Callable[..., Any]
_being_built: ContextVar[Any] = ContextVar("the PipelineLayer that is being built", default=None)


def construct_wrapper(construct: Function) -> Function:
    """Without a topology, fleet would number the stages as if there were no other axis."""
    signature = inspect.signature(construct)

    @functools.wraps(construct)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        call, mesh = signature.bind(self, *args, **kwargs), current_mesh()
        given, stages = call.arguments, mesh.degrees.pipeline
        if mesh.size(PIPELINE) == 1 < stages:  # the dense model of a comparison
            given.update(num_stages=1, topology=pipeline.one_stage_topology())
            given.update(seg_method="uniform", num_virtual_pipeline_stages=None)
        elif mesh.hybrid is not None and given.get("topology") is None:
            if given.get("num_stages") not in (None, stages):
                raise UsageError(
                    f"num_stages is {given['num_stages']}, but the mesh has {stages} pipeline "
                    "stage(s). Leave it out, or pass it to mpu.initialize_model_parallel."
                )
            given["topology"] = mesh.hybrid.topology()
        token = _being_built.set(self)
        try:
            construct(*call.args, **call.kwargs)
        finally:
            _being_built.reset(token)

    return __init__


@around
def build_layer_wrapper(build: Function, self: Any, **kwargs: Any) -> Any:
    """Fleet seeds only the default stream for each layer, and ignores the job's own seed."""
    if (model := _being_built.get()) is None:
        return build(self, **kwargs)
    token = _being_built.set(None)  # the layer may build descriptions of its own
    try:
        with seeded_for_layer(pipeline.seed_of(model, self, random.initial_seed())):
            return build(self, **kwargs)
    finally:
        _being_built.reset(token)


@around
def segment_wrapper(segment: Function, self: Any) -> list[int]:
    """Under `seg_method="layer:Class"`, earlier stages take the layers that do not divide."""
    places, parts = pipeline.layers_to_share_out(self)
    if len(places) % parts == 0:
        return segment(self)
    if len(places) < parts:
        raise UsageError(
            f"{self.method} finds {len(places)} layer(s) for {parts} stages, virtual ones "
            f'included. Use at most {len(places)} stages, or seg_method="uniform".'
        )
    counts = itertools.accumulate(even_sizes(len(places), parts)[:-1])
    return [0, *(places[count - 1] + 1 for count in counts), self.num_items]


def forward_wrapper(forward: Function) -> Function:
    """A schedule takes the memory from the tensors that it has sent. So it gets views, since
    backward may need the tensors themselves."""

    def shielded(x: Any) -> Any:
        return keep_node(view(x)) if isinstance(x, Tensor) else x

    @functools.wraps(forward)
    def with_views(self: Any, input: Any, chunk_id: int | None = None) -> Any:
        is_whole = pipeline.stage_count(self) == 1
        if is_whole and chunk_id is None and pipeline.is_v_shaped(self):  # it has two chunks still
            return forward(self, forward(self, input, 0), 1)
        out = forward(self, input, chunk_id)
        if is_whole:
            return out
        if type(out) is dict:
            return {key: shielded(x) for key, x in out.items()}
        return type(out)(map(shielded, out)) if type(out) in (tuple, list) else shielded(out)

    return with_views


@around
def recompute_wrapper(
    recompute: Function, options: dict[str, Any], function: Function, *args: Any
) -> Any:
    """Fleet's refuses the CPU. It is kept only to offload from an accelerator."""
    if options.get("offload") and paddle.get_device() != "cpu":
        return recompute(options, function, *args)
    return checkpoint(function, bool(options.get("partition")), *args)


def _is_on_the_mesh(model: Any) -> bool:
    return pipeline.stage_count(model) == current_mesh().degrees.pipeline


@around
@paddle.no_grad()
def copy_shared_wrapper(copy: Function, self: Any) -> None:
    """Put each shared weight's tie on its record, and give it the first holder's values."""
    stage_copies.note(self)
    if not _is_on_the_mesh(self):
        return copy(self)
    mesh = current_mesh()
    for name, stages, parameter in pipeline.shared_weights(self):
        group = mesh.partition([[line[s] for s in stages] for line in mesh.lines(PIPELINE)])
        if parameter is not None:
            records.mark_tied(parameter, group.rank == 0, records.Tie(name, group))
            if 0 not in parameter.shape:
                parameter.copy_(ParallelGroup(group).comm.broadcast(parameter.detach()), False)
    return None


@around
@paddle.no_grad()
def sum_shared_wrapper(reduce: Function, self: Any) -> None:
    """A reducer sums tied gradients when it finishes. Without one, they are summed here."""
    stage_copies.note(self)
    if not _is_on_the_mesh(self):
        return reduce(self)
    for parameter in self.parameters():  # now, since adapters may have been added
        records.mark_staged(parameter)
    ties = [(tie, p) for p in self.parameters() if (tie := records.record_of(p).tie)]
    for tie, parameter in sorted(ties, key=lambda pair: pair[0].name):
        if parameter.stop_gradient or records.has_reducer(parameter):
            continue
        (hooks := hooks_of(parameter)).apply_fixups()
        for _, total in FusedReduction([parameter], ParallelGroup(tie.group).comm, False).wait():
            set_gradient(parameter, total)
        hooks.add_fixups([drop_tied_copy] if tie.group.rank else [])
    return None
