"""Megatron's model-parallel interface, on fleet's groups. Weights are `[in, out]`, as in Paddle."""

import importlib
from typing import TYPE_CHECKING, Any

from vendor_layers.mesh.random import (
    get_cuda_rng_tracker,
    get_rng_tracker,
    model_parallel_cuda_manual_seed,
    model_parallel_manual_seed,
)
from vendor_layers.mpu.attributes import (
    copy_tensor_model_parallel_attributes,
    mark_partial_gradient,
    set_defaults_if_not_set_tensor_model_parallel_attributes,
    set_tensor_model_parallel_attributes,
)
from vendor_layers.mpu.groups import (
    destroy_model_parallel,
    get_attention_group,
    get_context_parallel_group,
    get_context_parallel_rank,
    get_context_parallel_world_size,
    get_data_parallel_group,
    get_data_parallel_rank,
    get_data_parallel_world_size,
    get_embedding_group,
    get_expert_model_parallel_group,
    get_expert_model_parallel_rank,
    get_expert_model_parallel_world_size,
    get_model_parallel_group,
    get_pipeline_model_parallel_first_rank,
    get_pipeline_model_parallel_group,
    get_pipeline_model_parallel_last_rank,
    get_pipeline_model_parallel_next_rank,
    get_pipeline_model_parallel_prev_rank,
    get_pipeline_model_parallel_rank,
    get_pipeline_model_parallel_world_size,
    get_tensor_model_parallel_group,
    get_tensor_model_parallel_rank,
    get_tensor_model_parallel_src_rank,
    get_tensor_model_parallel_world_size,
    get_tp_x_group,
    get_tp_x_rank,
    get_tp_x_world_size,
    get_tp_y_group,
    get_tp_y_rank,
    get_tp_y_world_size,
    get_virtual_pipeline_model_parallel_rank,
    initialize_model_parallel,
    is_pipeline_first_stage,
    is_pipeline_last_stage,
    is_unitialized,
    model_parallel_is_initialized,
    set_pipeline_model_parallel_rank,
    set_pipeline_model_parallel_world_size,
    set_tensor_model_parallel_rank,
    set_tensor_model_parallel_world_size,
    set_virtual_pipeline_model_parallel_rank,
)
from vendor_layers.parallel.context.sequence import (
    context_parallel_loss,
    get_attention_positions,
    get_batch_on_this_cp_rank,
    get_context_parallel_positions,
)
from vendor_layers.parallel.grid.functional import (
    gather_from_2d_parallel_region,
    scatter_to_2d_parallel_region,
)
from vendor_layers.parallel.tensor.data import (
    broadcast_data,
    divide,
    gather_split_1d_tensor,
    split_tensor_along_last_dim,
    split_tensor_into_1d_equal_chunks,
)
from vendor_layers.parallel.tensor.functional import parallel_matmul
from vendor_layers.parallel.tensor.head_loss import linear_cross_entropy
from vendor_layers.parallel.tensor.loss import vocab_parallel_cross_entropy
from vendor_layers.parallel.tensor.regions import (
    copy_to_tensor_model_parallel_region,
    gather_from_sequence_parallel_region,
    gather_from_tensor_model_parallel_region,
    reduce_from_tensor_model_parallel_region,
    reduce_scatter_to_sequence_parallel_region,
    scatter_to_sequence_parallel_region,
    scatter_to_tensor_model_parallel_region,
)
from vendor_layers.pipeline.schedules import pipeline_schedule
from vendor_layers.training.recompute import (
    checkpoint,
    init_checkpointed_activations_memory_buffer,
    reset_checkpointed_activations_memory_buffer,
)
from vendor_layers.training.reducer import GradientReducer

__all__ = [
    "ColumnParallelLinear",
    "GradientReducer",
    "RowParallelLinear",
    "VocabParallelEmbedding",
    "broadcast_data",
    "checkpoint",
    "context_parallel_loss",
    "copy_tensor_model_parallel_attributes",
    "copy_to_tensor_model_parallel_region",
    "destroy_model_parallel",
    "divide",
    "gather_from_2d_parallel_region",
    "gather_from_sequence_parallel_region",
    "gather_from_tensor_model_parallel_region",
    "gather_split_1d_tensor",
    "get_attention_group",
    "get_attention_positions",
    "get_batch_on_this_cp_rank",
    "get_context_parallel_group",
    "get_context_parallel_positions",
    "get_context_parallel_rank",
    "get_context_parallel_world_size",
    "get_cuda_rng_tracker",
    "get_data_parallel_group",
    "get_data_parallel_rank",
    "get_data_parallel_world_size",
    "get_embedding_group",
    "get_expert_model_parallel_group",
    "get_expert_model_parallel_rank",
    "get_expert_model_parallel_world_size",
    "get_model_parallel_group",
    "get_pipeline_model_parallel_first_rank",
    "get_pipeline_model_parallel_group",
    "get_pipeline_model_parallel_last_rank",
    "get_pipeline_model_parallel_next_rank",
    "get_pipeline_model_parallel_prev_rank",
    "get_pipeline_model_parallel_rank",
    "get_pipeline_model_parallel_world_size",
    "get_rng_tracker",
    "get_tensor_model_parallel_group",
    "get_tensor_model_parallel_rank",
    "get_tensor_model_parallel_src_rank",
    "get_tensor_model_parallel_world_size",
    "get_tp_x_group",
    "get_tp_x_rank",
    "get_tp_x_world_size",
    "get_tp_y_group",
    "get_tp_y_rank",
    "get_tp_y_world_size",
    "get_virtual_pipeline_model_parallel_rank",
    "init_checkpointed_activations_memory_buffer",
    "initialize_model_parallel",
    "is_pipeline_first_stage",
    "is_pipeline_last_stage",
    "is_unitialized",
    "linear_cross_entropy",
    "mark_partial_gradient",
    "model_parallel_cuda_manual_seed",
    "model_parallel_is_initialized",
    "model_parallel_manual_seed",
    "parallel_matmul",
    "pipeline_schedule",
    "reduce_from_tensor_model_parallel_region",
    "reduce_scatter_to_sequence_parallel_region",
    "reset_checkpointed_activations_memory_buffer",
    "scatter_to_2d_parallel_region",
    "scatter_to_sequence_parallel_region",
    "scatter_to_tensor_model_parallel_region",
    "set_defaults_if_not_set_tensor_model_parallel_attributes",
    "set_pipeline_model_parallel_rank",
    "set_pipeline_model_parallel_world_size",
    "set_tensor_model_parallel_attributes",
    "set_tensor_model_parallel_rank",
    "set_tensor_model_parallel_world_size",
    "set_virtual_pipeline_model_parallel_rank",
    "split_tensor_along_last_dim",
    "split_tensor_into_1d_equal_chunks",
    "vocab_parallel_cross_entropy",
]

if TYPE_CHECKING:
    from vendor_layers.layers.embedding import VocabParallelEmbedding
    from vendor_layers.layers.linear import ColumnParallelLinear, RowParallelLinear
else:

    def __getattr__(name: str) -> Any:
        if name in __all__:  # a layer: those are built on this package, and follow the device
            return getattr(importlib.import_module("vendor_layers"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
