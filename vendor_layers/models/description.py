"""Describes a model's layers as the plain data from which a backend runs the whole decoder.

That is right only if calling the layers would do nothing else. `generate` asks afresh at each of
its calls, so no description outlives a change to the model.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from paddle import Tensor, nn

from vendor_layers.backend import (
    DecoderBlock,
    DecoderWeights,
    Experts,
    GatedMlp,
    LinearMap,
    LowRank,
    Norm,
)
from vendor_layers.core.layout import even_range, whole_number
from vendor_layers.core.quant_formats import DTYPES
from vendor_layers.layers import PORTABLE
from vendor_layers.layers.expert_parts import (
    DOWN,
    GATE_UP,
    ExpertLinear,
    Router,
    SharedExpert,
    StackedExperts,
)
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.models.block import MLP, Block, RoutedExperts, SelfAttention
from vendor_layers.models.config import Config
from vendor_layers.models.norms import OffsetNorm, PlainNorm
from vendor_layers.models.own_code import NeedsLayers, OwnCode
from vendor_layers.paddle_internals.layers import has_forward_hooks
from vendor_layers.paddle_internals.parameters import parameter_table
from vendor_layers.paddle_internals.runs import run_of
from vendor_layers.paddle_internals.storage import has_value
from vendor_layers.parallel.tensor.adapters import adapters_of, weight_shard
from vendor_layers.parallel.tensor.quantized_weight import encoding_of
from vendor_layers.tensors.dtypes import dtype_name

_COLUMNS, _ROWS = (
    tuple(PORTABLE[f"{side}{kind}Linear"] for kind in ("Parallel", "SequenceParallel"))
    for side in ("Column", "Row")
)
_EMBEDDING = PORTABLE["VocabParallelEmbedding"]
_ACTIVATIONS = {None: "silu", False: "gelu", True: "gelu_tanh"}


def _parameter(layer: nn.Layer, name: str) -> Any:
    """Past the table's own look-up, which would gather a sharded parameter."""
    x = dict.get(parameter_table(layer), name)
    return getattr(layer, name, None) if x is None else x


def _checked(x: Any, *shape: int) -> Tensor:
    if x is not None and run_of(x) is not None:
        raise NeedsLayers("its weights are sharded")
    if 0 in shape:
        raise NeedsLayers("a rank has no share of a layer")
    if not (isinstance(x, Tensor) and x.is_dense() and has_value(x) and tuple(x.shape) == shape):
        raise NeedsLayers(f"a parameter is not a local tensor with values, of shape {list(shape)}")
    return x


def _matrix(
    weight: Any, inputs: int, outputs: int, transposed: bool = False, stack: Sequence[int] = ()
) -> LinearMap:
    shape = *stack, *((outputs, inputs) if transposed else (inputs, outputs))
    if (encoding := encoding_of(weight)) is None:
        if _checked(weight, *shape).element_size() < 4:
            raise NeedsLayers(f"it computes in {dtype_name(weight.dtype)}")
        return LinearMap(weight, inputs, outputs, transposed)
    is_whole = tuple(encoding.shard.shape) == shape and weight.stop_gradient
    if not is_whole or dtype_name(weight.dtype) != DTYPES[encoding.kind]:
        raise NeedsLayers("a quantised weight has been changed")
    scales = None if encoding.scales is None else _checked(encoding.scales, *encoding.scales_shape)
    starts = (encoding.matrix if stack else encoding).starts  # type: ignore[attr-defined]
    codes = _checked(weight, *encoding.codes_shape)
    return LinearMap(codes, inputs, outputs, transposed != encoding.is_transposed, scales, starts)


def _with_adapters(
    layer: nn.Layer, matrix: LinearMap, name: str = "weight", stack: Sequence[int] = ()
) -> LinearMap:
    found = []
    for adapter in (adapter for adapter in adapters_of(layer) if adapter.weight == name):
        spans = weight_shard(layer).ranges if adapter.part else [(0, matrix.outputs)]
        widths = [stop - start for start, stop in spans]
        index = adapter.index if adapter.part else 0
        down = _checked(_parameter(layer, adapter.down), *stack, matrix.inputs, adapter.rank)
        up = _checked(_parameter(layer, adapter.up), *stack, adapter.rank, widths[index])
        found.append(LowRank(down, up, adapter.scale, sum(widths[:index])))
    return matrix._replace(adapters=found) if found else matrix


def _product(layer: nn.Layer, inputs: int, outputs: int, transposed: bool = False) -> LinearMap:
    return _with_adapters(layer, _matrix(_parameter(layer, "weight"), inputs, outputs, transposed))


def _with_bias(layer: nn.Layer, matrix: LinearMap) -> LinearMap:
    bias = _parameter(layer, "bias")
    return matrix if bias is None else matrix._replace(bias=_checked(bias, matrix.outputs))


class _Describer:
    def __init__(self, config: Config, peers: ParallelGroup) -> None:
        self._config, self._peers, self._hidden = config, peers, config.hidden_size
        self._own_code = OwnCode()

    def _require(self, layer: Any, *kinds: type) -> None:
        name = type(layer).__name__
        if type(layer) not in kinds or self._own_code.is_in(layer):
            raise NeedsLayers(f"a {name} has code of its own")
        if has_forward_hooks(layer):
            raise NeedsLayers(f"a {name} has a forward hook")

    def _require_on_the_mesh(self, layer: Any, *kinds: type) -> None:
        self._require(layer, *kinds)
        group, peers = layer.model_parallel_group, self._peers
        is_alone = peers.degree == 1 and (group is None or group.nranks == 1)
        if not (is_alone or group is peers.group):
            raise NeedsLayers("it was built on another mesh")

    def _norm(self, layer: Any, width: int) -> Norm:
        self._require(layer, PlainNorm, OffsetNorm)
        weight = _checked(_parameter(layer, "weight"), width)
        return Norm(weight, layer.epsilon, float(type(layer) is OffsetNorm))

    def _column(self, layer: Any, outputs: int) -> LinearMap:
        self._require_on_the_mesh(layer, *_COLUMNS)
        return _with_bias(layer, _product(layer, self._hidden, outputs))

    def _row(self, layer: Any, inputs: int) -> LinearMap:
        self._require_on_the_mesh(layer, *_ROWS)
        matrix = _product(layer, inputs, self._hidden)
        return matrix if self._peers.rank else _with_bias(layer, matrix)

    def _share(self, size: int) -> int:
        start, stop = even_range(size, self._peers.degree, self._peers.rank)
        return stop - start

    def _mlp(self, mlp: Any) -> GatedMlp:
        self._require(mlp, MLP)
        inner = self._share(self._config.intermediate_size)
        maps = self._column(mlp.gate_up_proj, 2 * inner), self._row(mlp.down_proj, inner)
        return GatedMlp(*maps, _ACTIVATIONS[mlp.tanh_gelu])

    def _router(self, layer: Any, scores: int) -> LinearMap:
        self._require_on_the_mesh(layer, Router)
        return _product(layer, self._hidden, scores, transposed=True)

    def _shared_expert(self, layer: Any) -> GatedMlp:
        self._require(layer, SharedExpert)
        self._require(layer.gate_up_proj, ExpertLinear)
        self._require(layer.down_proj, ExpertLinear)
        inner = self._share(self._config.shared_expert_intermediate_size)
        gate_up = _product(layer.gate_up_proj, self._hidden, 2 * inner)
        return GatedMlp(gate_up, _product(layer.down_proj, inner, self._hidden))

    def _experts(self, layer: Any) -> Experts:
        self._require(layer, RoutedExperts)
        self._require(held := layer.experts, StackedExperts)
        config, hidden = self._config, self._hidden
        if layer.capacity_factor is not None or not 0 < layer.top_k <= config.num_experts:
            raise NeedsLayers("its experts may drop tokens")
        inner = self._share(config.moe_intermediate_size or config.intermediate_size)
        stack, maps = [config.num_experts], []
        for name, sizes in ((GATE_UP, (hidden, 2 * inner)), (DOWN, (inner, hidden))):
            matrix = _matrix(_parameter(held, name), *sizes, stack=stack)
            maps.append(_with_adapters(held, matrix, name, stack))
        shared, gate = layer.shared_expert, layer.shared_expert_gate
        return Experts(
            self._router(layer.gate, config.num_experts),
            GatedMlp(maps[0], maps[1]),
            layer.top_k,
            layer.normalize,
            None if shared is None else self._shared_expert(shared),
            None if gate is None else self._router(gate, 1),
        )

    def _block(self, block: Any, heads: Sequence[int]) -> DecoderBlock:
        self._require(block, Block)
        self._require(attention := block.self_attn, SelfAttention)
        hidden, width, scale = self._hidden, self._config.head_width, attention.scale
        if attention.heads != heads or attention.width != width or 0 in heads:
            raise NeedsLayers("its blocks differ in their heads")
        if attention.window is not None:
            whole_number("window", attention.window)
        norms = {"mlp_norm": self._norm(block.post_attention_layernorm, hidden)}
        if block.has_post_norms:
            norms["attention_output_norm"] = norms["mlp_norm"]
            norms["mlp_norm"] = self._norm(block.pre_feedforward_layernorm, hidden)
            norms["mlp_output_norm"] = self._norm(block.post_feedforward_layernorm, hidden)
        if attention.q_norm is not None and attention.k_norm is not None:
            norms["query_norm"] = self._norm(attention.q_norm, width)
            norms["key_norm"] = self._norm(attention.k_norm, width)
        return DecoderBlock(
            attention_norm=self._norm(block.input_layernorm, hidden),
            qkv=self._column(attention.qkv_proj, sum(heads) * width),
            output=self._row(attention.o_proj, heads[0] * width),
            mlp=(self._experts if block.has_experts else self._mlp)(block.mlp),
            scale=width**-0.5 if scale is None else scale,
            window=attention.window,
            rotation=range(len(self._config.ropes))[attention.rope_index],
            interleaved=attention.rotary_mode == "interleave",
            **norms,
        )

    def whole(self, decoder: Any, lm_head: nn.Layer | None) -> DecoderWeights:
        config, hidden, table = self._config, self._hidden, decoder.embed_tokens
        if self._own_code.is_in(decoder):
            raise NeedsLayers("its decoder has code of its own")
        self._require_on_the_mesh(table, _EMBEDDING)
        if table.padding_idx is not None:
            raise NeedsLayers("its embedding has a padding_idx")
        words = self._share(config.vocab_size)
        # The layers take these two from the config that built them, though the model's be replaced.
        built, blocks = decoder.layout.config, list(decoder.layers)
        if len(blocks) != built.num_hidden_layers:
            raise NeedsLayers("blocks have been added or removed")
        self._require(blocks[0], Block)
        self._require(blocks[0].self_attn, SelfAttention)
        heads = blocks[0].self_attn.heads
        if lm_head is None:
            head = _matrix(_parameter(table, "weight"), hidden, words, transposed=True)
        else:
            head = self._column(lm_head, words)
        return DecoderWeights(
            _product(table, words, hidden),
            [self._block(block, heads) for block in blocks],
            self._norm(decoder.norm, hidden),
            head,
            heads[0],
            heads[1],
            config.head_width,
            table.vocab_start_index,
            built.embedding_scale,
            config.final_logit_softcapping or 0.0,
        )


def describe(config: Config, decoder: nn.Layer, lm_head: nn.Layer | None) -> DecoderWeights:
    """This rank's part of a model that is split over the tensor group, or not at all."""
    return _Describer(config, ParallelGroup()).whole(decoder, lm_head)
