"""What `record()` watches and reads: optimizers' updates, wrapped models and sharded parameters."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.distributed.fleet.meta_parallel.parallel_layers import pp_layers
from paddle.optimizer import Optimizer

from vendor_layers.paddle_internals.autograd import all_objects
from vendor_layers.paddle_internals.layers import named_layers
from vendor_layers.paddle_internals.optimizers import parameter_groups
from vendor_layers.paddle_internals.owners import Owners

CALL = "paddle.nn.layer.layers.Layer.__call__"
# It gets each group's gradients once they are reduced, unscaled and clipped.
APPLY_GRADIENTS = "paddle.optimizer.optimizer.Optimizer._create_optimization_pass"
SCALER_STEP = "paddle.amp.grad_scaler.GradScaler.step"


def host_values(tensor: Tensor) -> np.ndarray | None:
    """A copy, made with no kernel and no collective, or None if there can be none."""
    if tensor.is_dist() or not (tensor.is_dense() or tensor.is_selected_rows()):
        return None
    if 0 in tensor.shape:
        return np.empty(tensor.shape, np.float32)
    return tensor.numpy() if tensor._is_initialized() else None


def host_gradient(gradient: Tensor, shape: list[int]) -> np.ndarray | None:
    values = host_values(gradient)
    if values is None or not gradient.is_selected_rows():
        return values
    dense = np.zeros(shape, values.dtype)
    np.add.at(dense, gradient.rows(), values)
    return dense


def pairs_of(params_grads: Any) -> list[tuple[Tensor, Tensor]]:
    pairs = params_grads if isinstance(params_grads, list) else params_grads["params"]
    return [(p, grad) for p, grad in pairs if grad is not None and not p.stop_gradient]


def has_overflowed(optimizer: Any) -> bool:
    """Whether a scaler has told it to leave the parameters as they are."""
    found = optimizer._get_auxiliary_var("found_inf")
    return bool(found.numpy().any() if isinstance(found, Tensor) else found)


def updated_copy(optimizer: Any, parameter: Tensor) -> Tensor:
    """Its master weight, if it has one yet."""
    return (getattr(optimizer, "_master_weights", None) or {}).get(parameter.name, parameter)


def has_optimizer(parameters: list[Tensor]) -> bool:
    """Whether one that goes through `APPLY_GRADIENTS` has any of these. It is slow.

    On several ranks any will do, since a sharded one holds runs or buffers in their place.
    """
    ids, may_be_sharded = set(map(id, parameters)), paddle.distributed.get_world_size() > 1
    return any(
        may_be_sharded or id(parameter) in ids
        for item in all_objects()
        if issubclass(type(item), Optimizer) and type(item).__name__ != "LBFGS"
        for group in parameter_groups(item)
        for parameter in group
    )


def sharded_runs() -> dict[str, tuple[int, int]]:
    """Under `split_param` and stage 3, an optimizer updates runs of flattened parameters.

    Returns where each starts and stops, by its name. It is slow.
    """
    found = {}
    for item in all_objects():
        kinds = {kind.__name__ for kind in type(item).__mro__} if _is_sharder(item) else ()
        if "GroupShardedStage3" in kinds:
            for name, runs in item._param2buffer.items():
                start, stop = runs[item._rank]
                found[name] = int(start), int(stop)
        elif "DygraphShardingOptimizerV2" in kinds:
            for buffer in item._comm_buffer_list:
                for name, view in buffer._sharding_param_grad_view.items():
                    start, stop = view._param_begin - view._index, view._param_end - view._index
                    found[name] = int(start), int(stop)
    return found


def _is_sharder(item: Any) -> bool:
    return "Shard" in type(item).__name__


def place_in(buffer: Tensor, parameter: Tensor) -> slice | None:
    """Where it lies, if it is a view of this flat tensor, as under `tensor_fusion`."""
    if buffer.ndim != 1 or not (buffer._is_initialized() and parameter._is_initialized()):
        return None
    start = (parameter.data_ptr() - buffer.data_ptr()) // buffer.element_size()
    stop = start + math.prod(parameter.shape)
    is_inside = parameter.dtype == buffer.dtype and 0 <= start < stop <= buffer.shape[0]
    return slice(start, stop) if is_inside else None


def holds_gradient(gradient: Tensor) -> bool:
    return gradient.is_selected_rows() or gradient._is_initialized()


def layer_of(parameter: Tensor) -> nn.Layer | None:
    return Owners().layer_of(parameter)


def is_wrapper(layer: nn.Layer) -> bool:
    return without_wrappers(layer) is not layer


def without_wrappers(layer: nn.Layer) -> nn.Layer:
    """Those of data, tensor, pipeline and sharded parallel, and of mixed precision."""
    table = vars(layer).get("_sub_layers", {})
    inside = table.get("_layers", table.get("_layer"))
    if inside is None or not any(
        kind.__module__.startswith("paddle.distributed.") for kind in type(layer).__mro__
    ):
        return layer
    return without_wrappers(inside)


def outermost_holder(layer: nn.Layer) -> nn.Layer:
    """The model that it is part of, which Paddle does not record. It is slow."""
    holders: defaultdict[int, list[nn.Layer]] = defaultdict(list)
    for item in all_objects():
        if issubclass(type(item), nn.Layer):
            for child in vars(item).get("_sub_layers", {}).values():
                holders[id(child)].append(item)
    waiting, seen, tops = [layer], {id(layer)}, []
    for found in waiting:
        tops += [] if holders[id(found)] else [without_wrappers(found)]
        waiting += [x for x in holders[id(found)] if id(x) not in seen]
        seen.update(map(id, holders[id(found)]))

    def extent(top: nn.Layer) -> tuple[bool, int]:
        inside = top.sublayers(include_self=True)
        return any(isinstance(x, pp_layers.PipelineLayer) for x in inside), len(inside)

    return max(tops, key=extent, default=layer)


def is_first_stage(model: Any) -> bool:
    return model._stage_id == 0


def holds_entries(child: str) -> bool:
    """Whether a pipeline's child of this name is an entry, a chunk of them, or the shared ones."""
    return child.isdigit() or child == "shared_layers"


def stage_entries(model: Any) -> tuple[list[tuple[int, str, nn.Layer]], list[str]]:
    """This stage's layers with their places and names, and the names of all the stages' layers.

    PaddleNLP and PaddleFormers say what each is called in the model that has no stages.
    """
    prefixes: dict[str, str] = getattr(model, "get_sequential_name_prefixes", dict)()
    built, entries, names = dict(named_layers(model)), [], []
    for place, description in enumerate(model._layers_desc):
        name, layer = str(place), built.get(str(place))
        if isinstance(description, pp_layers.SharedLayerDesc):
            name = f"shared_layers.{description.layer_name}"
            layer = (
                built.get(name) if model.get_stage_from_index(place) == model._stage_id else None
            )
        names.append(prefixes.get(str(place), name))
        if layer is not None:
            entries.append((place, names[-1], layer))
    return entries, names


def is_channels_first(layer: nn.Layer) -> bool:
    fields = vars(layer)
    return str(fields.get("_data_format") or fields.get("data_format")).startswith("NC")


def uses_tf32() -> bool:
    """Whether float32 convolutions or matmuls may be rounded to TensorFloat-32."""
    if not (paddle.is_compiled_with_cuda() and paddle.get_device().startswith("gpu")):
        return False
    if paddle.is_compiled_with_rocm():
        return False
    return paddle.device.cuda.get_device_capability()[0] >= 8
