"""Hands a whole block to the backend, where calling its layers would do nothing else.

Between two large matmuls the processor's caches hold nothing of Python or Paddle, so each layer's
call costs many times what it does in a loop. Every call of a block is checked afresh.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import paddle
from paddle import Tensor, nn

from vendor_layers import ops
from vendor_layers.backend import BlockOptions, BlockWeights, Refusal, recording
from vendor_layers.layers import PORTABLE
from vendor_layers.layers.followers import followers
from vendor_layers.mesh.axes import CONTEXT, TENSOR, current_mesh
from vendor_layers.models.norms import PlainNorm
from vendor_layers.models.own_code import NeedsLayers, OwnCode
from vendor_layers.ops.attention.fused_rotary import causal_options
from vendor_layers.paddle_internals.amp import is_autocasting
from vendor_layers.paddle_internals.autograd import has_saving_hooks
from vendor_layers.paddle_internals.layers import has_forward_hooks, sublayer_table
from vendor_layers.paddle_internals.parameters import parameter_table
from vendor_layers.paddle_internals.storage import has_value
from vendor_layers.paddle_internals.tracing import building_graph
from vendor_layers.parallel.tensor.block_function import BlockFunction
from vendor_layers.parallel.tensor.matmuls import Matmuls
from vendor_layers.parallel.tensor.quantized_weight import encoding_of
from vendor_layers.resolver import resolve
from vendor_layers.training.recompute_trace import inner_traces

OPERATION = "transformer_block"
_LEAST_TOKENS = 32  # fewer take the kernels for decoding
_FLOAT32 = (paddle.float32,)  # `in` tries identity first, which is far quicker than comparing
_COLUMN, _ROW = PORTABLE["ColumnParallelLinear"], PORTABLE["RowParallelLinear"]
_CALLED = "add_rms_norm", "rotary_attention", "swiglu"
_NORMS = "input_layernorm", "post_attention_layernorm"
_KINDS: tuple[Any, ...] = (PlainNorm, _COLUMN, _ROW)  # of each half of a block


def _require_plain(layers: Sequence[Any], kinds: Sequence[type], own_code: OwnCode) -> None:
    for layer, kind in zip(layers, kinds, strict=True):
        if type(layer) is not kind:
            raise NeedsLayers(f"it has another layer in place of a {kind.__name__}")
        if "forward" in vars(layer) or has_forward_hooks(layer) or own_code.is_in(layer):
            raise NeedsLayers(f"a {kind.__name__} has an adapter, a hook or code of its own")


def _parts(layer: nn.Layer, *names: str) -> list[Any]:
    """None for one that is no sublayer. A plain attribute would hide that of the same name."""
    table, own = sublayer_table(layer), vars(layer)
    return [None if name in own else table.get(name) for name in names]


def _is_usual(x: Any, *shape: int) -> bool:
    if not (isinstance(x, Tensor) and x.dtype in _FLOAT32 and x.is_dense() and has_value(x)):
        return False
    return tuple(x.shape) == shape and x.is_contiguous()


def _require_plain_call() -> None:
    mesh = current_mesh()
    if mesh.is_running(TENSOR) or mesh.is_running(CONTEXT):
        raise NeedsLayers("the mesh has a tensor or a context axis")
    if followers or building_graph() or is_autocasting() or recording.active.get() is not None:
        raise NeedsLayers("it runs under profile, record, to_static, auto_cast or Replay")
    if any(getattr(ops, name) is not ops.declarations()[name].function for name in _CALLED):
        raise NeedsLayers("one of its operations has been replaced")
    # A recomputed function must take the same steps twice, though a hook may have gone meanwhile.
    if inner_traces.get() is not None or has_saving_hooks():
        raise NeedsLayers("it is recomputed, or its saved tensors have hooks")


def _layers(block: nn.Layer, kinds: tuple[type, type]) -> tuple[Any, list[Any]]:
    """Its attention, and the layers that hold the `BlockWeights`."""
    own_code = OwnCode()
    attention, mlp, *norms = _parts(block, "self_attn", "mlp", *_NORMS)
    _require_plain((attention, mlp), kinds, own_code)
    has_dropout = attention.training and attention.dropout
    if mlp.tanh_gelu is not None or attention.q_norm is not None or has_dropout:
        raise NeedsLayers("it has GELU, norms of its heads, or dropout")
    layers = [norms[0], *_parts(attention, "qkv_proj", "o_proj")]
    layers += norms[1], *_parts(mlp, "gate_up_proj", "down_proj")
    _require_plain(layers, _KINDS * 2, own_code)
    return attention, layers


def _are_usual_inputs(
    x: Tensor, cos: Tensor, sin: Tensor, hidden: Mapping[str, Tensor], width: int
) -> bool:
    ids = hidden.get("segment_ids")
    if x.ndim != 2 or cos.ndim != 4 or len(hidden) > (ids is not None):
        return False
    (tokens, features), (rows, length, _, _) = x.shape, cos.shape
    if not length or tokens % length or rows not in (1, tokens // length):
        return False
    if ids is not None and list(ids.shape) != [tokens // length, length]:
        return False
    has_tables = all(t.stop_gradient and _is_usual(t, rows, length, 1, width) for t in (cos, sin))
    return has_tables and _is_usual(x, tokens, features)


def _weights(layers: list[Any], hidden: int, heads: list[int], width: int) -> BlockWeights:
    tables = list(map(parameter_table, layers))
    found: list[Any] = [dict.get(table, "weight") for table in tables]
    if any(len(table) != 1 for table in tables) or not isinstance(found[-1], Tensor):
        raise NeedsLayers("it has biases, scales or other parameters besides its weights")
    inner = found[-1].shape[0]
    shapes = (hidden,), (hidden, sum(heads) * width), (heads[0] * width, hidden)
    later = (hidden,), (hidden, 2 * inner), (inner, hidden)
    for weight, shape in zip(found, (*shapes, *later), strict=True):
        if 0 in shape or not _is_usual(weight, *shape) or encoding_of(weight) is not None:
            raise NeedsLayers("a weight is not a whole float32 tensor")
    for own in map(vars, layers):
        if own.get("is_mp") or own.get("bias") is not None or "weight" in own:
            raise NeedsLayers("a layer is split, or has a weight or bias that is no parameter")
    return BlockWeights(*found)


def run_whole(
    block: nn.Layer,
    kinds: tuple[type, type],
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    hidden: Mapping[str, Tensor],
) -> Tensor | None:
    """The block's output, or None if its layers have to be called.

    Args:
        kinds: The classes of its attention and its MLP.
    """
    dispatcher = resolve()
    if (kernel := dispatcher.kernels.get(OPERATION)) is None or x.shape[0] < _LEAST_TOKENS:
        return None
    try:
        _require_plain_call()
        attention, layers = _layers(block, kinds)
        if not _are_usual_inputs(x, cos, sin, hidden, attention.width):
            raise NeedsLayers("it has a mask, a partial rotation, or inputs of another form")
        weights = _weights(layers, x.shape[1], attention.heads, attention.width)
        matmuls = Matmuls(dispatcher)  # it settles the precision, and records one that is refused
        options = BlockOptions(
            (layers[0].epsilon, layers[3].epsilon),
            attention.heads[1],
            attention.rotary_mode,
            causal_options(cos, hidden.get("segment_ids"), attention.window, attention.scale),
            matmuls.precision,
        )
        if isinstance(result := kernel(x, cos, sin, weights, options), Refusal):
            raise NeedsLayers(result.reason)
    except NeedsLayers as why:
        dispatcher.choices["a block of the decoder", "layer by layer", str(why)] += 1
        return None
    dispatcher.calls[OPERATION] += 1
    return BlockFunction(result, matmuls)(x, *weights)
