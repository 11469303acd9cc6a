"""The steps of fleet's DualPipeV that we replace. The order of the passes stays fleet's.

A rank holds two chunks of the model, which fleet calls phases: 0 on the way from the first rank to
the last, and 1 on the way back. So the first rank has both the inputs and the loss.

Fleet's own steps need CUDA and DeepEP, one shape throughout the pipeline, and a gradient for every
tensor. They also give the layers lists in place of tensors, and cannot evaluate. A model that
defines `overlapped_forward_backward` runs its own passes, and keeps fleet's lists.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import paddle
from paddle import Tensor
from paddle.distributed.fleet.meta_parallel import dualpipev
from paddle.distributed.fleet.meta_parallel import pipeline_parallel as schedules

from vendor_layers.paddle_internals.p2p import Arriving, Links, flattened, with_gradients

Function = Callable[..., Any]
DualPipeV = dualpipev.DualPipeVParallel
CLASS = f"{dualpipev.__name__}.DualPipeVParallel"


class Parcel(list):
    """What one chunk passes to another, as the list that fleet stores. It is filled by `open`."""

    is_one = False
    arrival: Arriving | None = None

    def hold(self, message: Any) -> Parcel:
        self[:], self.is_one = flattened(message), isinstance(message, Tensor)
        return self

    def open(self) -> Any:
        if self.arrival is not None:
            self.hold(self.arrival.wait())
            self.arrival = None
        return self[0] if self.is_one else tuple(self)


class _Operation(NamedTuple):
    is_send: bool
    tensors: Any
    peer: int


class Batches:
    """In place of fleet's `BatchCommHelper`, whose methods it has.

    Attributes:
        labels: Those that came with inputs from an iterator, until their loss is due.
        outputs: The model's, in an evaluation without a loss.
    """

    def __init__(self, links: Links) -> None:
        self.links = links
        self.labels: deque[Any] = deque()
        self.outputs: list[Any] = []

    def clear_meta_cache(self) -> None:
        """Trainers call it when their shapes change."""

    def recv_meta_from_head(self, group: Any, is_needed: bool) -> None:
        """Fleet calls it as each batch begins."""
        self.labels.clear()

    def append_irecv(self, operations: list[Any], source: int, group: Any, **_: Any) -> Parcel:
        operations.append(_Operation(False, parcel := Parcel(), group.get_group_rank(source)))
        return parcel

    def append_isend(
        self, operations: list[Any], tensors: Any, to: int, group: Any, *_: Any
    ) -> None:
        message = tensors.open() if isinstance(tensors, Parcel) else tuple(tensors)
        operations.append(_Operation(True, message, group.get_group_rank(to)))


def commit(self: Any, p2p_overlap: bool = False, use_outer_event_wait: bool = False) -> None:
    """Begin the transfers that fleet has listed. Each is awaited only by the pass that needs it."""
    if (event := dualpipev.EventStore.event) is not None:  # a model has used a stream of its own
        event.current_stream_wait()
        dualpipev.EventStore.set(None)
    operations = [*self.comm_forward_ops, *self.comm_backward_ops]
    self.comm_forward_ops, self.comm_backward_ops = [], []
    sends = [(o.tensors, o.peer) for o in operations if o.is_send]
    receives = [o for o in operations if not o.is_send]
    arrivals = self._p2p_helper.links.exchange(sends, [o.peer for o in receives])
    for operation, arrival in zip(receives, arrivals, strict=True):
        operation.tensors.arrival = arrival
    self._free_tensors()


def forward_inputs(self: Any, datasets: list[Iterator[Any]], phase: int, index: int) -> Any:
    """For a model that runs its own passes, a list. Otherwise what the chunk before returned."""
    if self.is_pipeline_first_stage() and phase == 0:
        inputs, labels = next(datasets[0])[:2]
        if datasets[0] is datasets[1]:  # fleet would read it again, and get later labels
            self._p2p_helper.labels.append(labels)
        self.input_tensors[0].append([])  # nothing takes their gradients
        return inputs
    inputs = self.input_tensors[phase][index]
    if self.forward_only:
        self.input_tensors[phase][index] = None
    message = inputs.open() if isinstance(inputs, Parcel) else inputs
    if self.overlapped_forward_backward:
        return list(inputs)
    return schedules.tuple_to_dict_helper(message)[0]


def forward_labels(original: Function, self: Any, datasets: Any, phase: int, index: int) -> Any:
    if phase == 1 and self._compute_loss and self._p2p_helper.labels:
        return self._p2p_helper.labels.popleft()
    return original(self, datasets, phase, index)


def forward_step(original: Function, self: Any, phase: int, datasets: Any = None) -> None:
    if self.overlapped_forward_backward:
        return original(self, phase, datasets)
    index = self.current_f_acc_id[phase]
    self.current_f_acc_id[phase] += 1
    inputs = self._get_forward_inputs(datasets, phase, index)
    output = self._layers.forward(inputs, chunk_id=phase)
    if not (self.is_pipeline_first_stage() and phase == 1):
        parcel = Parcel().hold(schedules.dict_to_tuple_helper(output))
        self.output_tensors[phase].append(parcel)
        if self.is_pipeline_last_stage() and phase == 0:  # the turn, which stays on this rank
            leaves = [_as_leaf(x) for x in parcel]
            self.input_tensors[1].append(Parcel().hold(leaves[0] if parcel.is_one else leaves))
    elif self._compute_loss:
        labels = self._get_forward_labels(datasets, phase, index)
        loss = self._layers._loss_fn[self.loss_fn_idx](output, labels)
        loss = loss[0] if isinstance(loss, tuple | list) and len(loss) == 1 else loss
        share = 1 if self._delay_scale_loss else 1 / self.accumulate_steps
        with paddle.amp.auto_cast(enable=False):
            self._store_forward_loss(phase, loss * share)  # Ascend divides by no number
    else:
        self._p2p_helper.outputs.append(output := schedules.dict_to_tuple_helper(output))
        self._offload_tensors(output)
    return None


def _as_leaf(x: Tensor | None) -> Tensor | None:
    if x is None:
        return None
    leaf = x.detach()
    leaf.stop_gradient = x.stop_gradient
    if hasattr(x, "key"):
        leaf.key = x.key
    return leaf


def backward_inputs(original: Function, self: Any, phase: int, index: int) -> tuple[Any, Any]:
    outputs, gradients = self.output_tensors[phase][index], self.output_grad_tensors[phase][index]
    if isinstance(gradients, Parcel):
        gradients.open()
    if self.overlapped_forward_backward:
        return original(self, phase, index)
    self.output_tensors[phase][index] = self.output_grad_tensors[phase][index] = None
    return with_gradients(outputs, gradients)


@paddle.no_grad()
def evaluate(
    self: Any,
    data: Any,
    compute_loss: bool = False,
    loss_fn_idx: int = 0,
    return_host_tensor: bool = False,
) -> Any:
    """`eval_batch`. Without a loss, the first rank gets the outputs, and the others none."""
    names = "_compute_loss", "loss_fn_idx", "_return_host_tensor", "overlapped_forward_backward"
    before = {name: getattr(self, name) for name in names}
    vars(self).update(
        zip(names, (compute_loss, loss_fn_idx, return_host_tensor, False), strict=True)
    )
    self._layers.eval()
    try:
        loss = self.forward_backward_pipeline(data, None, forward_only=True)
        return loss if compute_loss else self._p2p_helper.outputs
    finally:
        vars(self).update(before)
        self._p2p_helper.outputs = []


REPLACEMENTS: dict[str, Function] = {
    f"{CLASS}._commit_and_wait_comm": commit,
    f"{CLASS}._get_forward_inputs": forward_inputs,
}
WRAPPERS: dict[str, Function] = {  # each takes fleet's method first
    f"{CLASS}._get_forward_labels": forward_labels,
    f"{CLASS}._forward_compute": forward_step,
    f"{CLASS}._get_backward_inputs": backward_inputs,
}
