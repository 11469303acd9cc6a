"""Fleet's tensor- and sequence-parallel collectives, on the backend's communicator."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import paddle
from paddle import Tensor
from paddle.distributed import ReduceOp

from vendor_layers.errors import UsageError
from vendor_layers.integrations.common import (
    Function,
    Wrapper,
    around,
    require_even_sequence,
)
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.mesh.records import has_partial_gradient
from vendor_layers.paddle_internals.groups import world
from vendor_layers.paddle_internals.storage import take_over_memory
from vendor_layers.parallel.tensor import regions
from vendor_layers.training.gradient_hooks import drop_copy, hooks_of
from vendor_layers.training.gradients import FusedReduction, gradient_of, set_gradient


def _is_ours(group: Any) -> bool:
    """Static graphs keep Paddle's operators, and a rank outside the group gets Paddle's None."""
    return paddle.in_dynamic_mode() and (group is None or group.is_member())


def or_world(group: Any) -> Any:
    return world() if group is None else group


def _mapping(ours: Function) -> Wrapper:
    @around
    def mapping(
        original: Function, tensor: Tensor, group: Any = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        if _is_ours(group):
            return ours(tensor, group=or_world(group))
        return original(tensor, group, *args, **kwargs)

    return mapping


identity_wrapper = _mapping(regions.copy_to_tensor_model_parallel_region)
concat_wrapper = _mapping(regions.gather_from_tensor_model_parallel_region)
split_wrapper = _mapping(regions.scatter_to_tensor_model_parallel_region)


@around
def all_reduce_wrapper(
    original: Function,
    tensor: Tensor,
    op: Any = ReduceOp.SUM,
    group: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    if _is_ours(group) and op == ReduceOp.SUM:  # Paddle refuses the other reductions itself
        return regions.reduce_from_tensor_model_parallel_region(tensor, or_world(group))
    return original(tensor, op, group, *args, **kwargs)


# Paddle's ScatterOp, GatherOp, AllGatherOp and ReduceScatterOp call the next three.


@around
def scatter_wrapper(original: Function, input: Tensor) -> Tensor:
    require_even_sequence(input, ParallelGroup().degree)
    return original(input)


def all_gather(input: Tensor) -> Tensor:
    peers = ParallelGroup()
    return input.clone() if peers.degree == 1 else peers.comm.all_gather(input)


def reduce_scatter(input: Tensor) -> Tensor:
    peers = ParallelGroup()
    require_even_sequence(input, peers.degree)
    return input.clone() if peers.degree == 1 else peers.comm.reduce_scatter(input)


@paddle.no_grad()
def reshard(x: Tensor, group: Any, split_axis: int = 2, concat_axis: int = 0) -> Tensor:
    """The exchange of `sep_degree`. PaddleNLP's own swaps its input and its output."""
    comm = ParallelGroup(or_world(group)).comm
    if x.shape[split_axis] % comm.size:
        raise UsageError(
            f"PaddleNLP's sep_parallel_degree needs equal shares, but {x.shape[split_axis]} does "
            f"not divide among {comm.size} ranks. Pad the sequence to a multiple of {comm.size}."
        )
    arrived = comm.all_to_all(paddle.stack(paddle.split(x, comm.size, split_axis)))
    return paddle.concat(paddle.unstack(arrived), concat_axis)


@paddle.no_grad()
def _sum_now(peers: ParallelGroup, parameter: Tensor) -> None:
    if gradient_of(parameter) is not None:
        for _, total in FusedReduction([parameter], peers.comm, average=False).wait():
            set_gradient(parameter, total)
        hooks_of(parameter).add_fixups([drop_copy] if peers.rank else [])


def register_sequence_parallel_allreduce_hooks(
    model: paddle.nn.Layer, accumulation_steps: int, fuse_sequence_parallel_allreduce: bool
) -> None:
    """Sums each addition once, however many there are.

    Paddle's hooks count them, and sum an earlier sum again if a recomputed block runs twice.
    """
    if accumulation_steps > 0 and (peers := ParallelGroup()).degree > 1:
        for parameter in filter(has_partial_gradient, model.parameters()):
            hooks_of(parameter).unattended = functools.partial(_sum_now, peers)


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)


@around
def broadcast_input_wrapper(original: Function, hcg: Any, /, *inputs: Any, **kwargs: Any) -> Any:
    """Paddle's function refuses the CPU. Like it, this overwrites the tensors that it is given."""
    peers = ParallelGroup(hcg.get_model_parallel_group())
    if peers.dispatcher.device != "cpu":
        return original(hcg, *inputs, **kwargs)
    if peers.degree == 1:
        return inputs, kwargs
    tensors = list(_tensors((inputs, kwargs)))
    counts = peers.comm.gather_integers(len(tensors))
    if len(set(counts)) > 1:
        raise UsageError(
            f"The ranks of a tensor group passed {list(counts)} tensors to the model. "
            "Call it with the same arguments on every rank."
        )
    for tensor in tensors:
        shape = peers.comm.broadcast(paddle.to_tensor([0, *tensor.shape], "int64")).tolist()[1:]
        mine = tensor.detach() if shape == tensor.shape else paddle.zeros(shape, tensor.dtype)
        first = peers.comm.broadcast(mine)
        if peers.rank and 0 not in shape:
            take_over_memory(tensor, first)
    return inputs, kwargs
