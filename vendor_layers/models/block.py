"""One layer of the decoder. Its parameters have Hugging Face's names, but that `qkv_proj` and
`gate_up_proj` are fused in every family."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor, nn

from vendor_layers import ops
from vendor_layers.layers.experts import MixtureOfExperts
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.models import norms, whole_block
from vendor_layers.models.config import ACTIVATIONS
from vendor_layers.models.layout import ActivationLayout
from vendor_layers.parallel.expert.routing import Routes, balance_loss
from vendor_layers.tensors.dtypes import cast


class SelfAttention(nn.Layer):
    def __init__(self, layout: ActivationLayout, window: int | None) -> None:
        super().__init__()
        config, self.layout, self.window = layout.config, layout, window
        self.width, self.scale = config.head_width, config.attention_scale
        self.dropout = config.attention_dropout
        self.rope_index = len(config.ropes) - 1 if window else 0
        self.rotary_mode = "interleave" if config.ropes[self.rope_index].interleaved else "half"
        queries, keys = config.num_attention_heads * self.width, config.kv_heads * self.width
        # Whole heads only, and each query head on the same rank as its key-value head.
        heads = {"granularity": self.width, "kv_heads": config.kv_heads}
        self.qkv_proj = layout.column((queries, keys, keys), config.qkv_bias, **heads)
        self.o_proj = layout.row(queries, config.o_bias, **heads)
        self.q_norm = norms.whole(config, self.width) if config.qk_norm else None
        self.k_norm = norms.whole(config, self.width) if config.qk_norm else None
        self.heads = [size // self.width for size in self.qkv_proj.output_sizes_per_partition]

    def forward(
        self,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        cache: ops.KeyValueCache | None = None,
        **hidden: Tensor,
    ) -> Tensor:
        is_cached = cache is not None
        fused = self.layout.to_heads(self.qkv_proj(x), cos.shape[1], self.width, is_cached)
        group = None if is_cached else self.layout.attention_group()
        dropout = self.dropout if self.training else 0.0
        options: dict[str, Any] = {"window": self.window, "scale": self.scale, **hidden}
        has_steps_between = is_cached or self.q_norm is not None or cos.shape[-1] != self.width
        is_plain = not (has_steps_between or dropout or "mask" in hidden or 0 in self.heads)
        if is_plain and ParallelGroup(group).degree == 1:
            mode = self.rotary_mode
            mixed = ops.rotary_attention(
                fused, cos, sin, self.heads[1], rotary_mode=mode, **options
            )
        else:
            heads = self._heads(fused, cos, sin, cache)
            mixed = ops.attention(*heads, causal=True, dropout=dropout, group=group, **options)
        return self.o_proj(self.layout.from_heads(mixed, is_cached))

    def _heads(
        self, fused: Tensor, cos: Tensor, sin: Tensor, cache: ops.KeyValueCache | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = paddle.split(fused, self.heads, axis=2)
        if self.q_norm is not None and self.k_norm is not None:
            query, key = self.q_norm(query), self.k_norm(key)
        query, key = self._rotated(query, cos, sin), self._rotated(key, cos, sin)
        return (query, key, value) if cache is None else (query, *cache.append(key, value))

    def _rotated(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if (width := cos.shape[-1]) == self.width:
            return ops.rotary_mul(x, cos, sin, self.rotary_mode)
        turned, kept = paddle.split(x, [width, self.width - width], axis=-1)
        return paddle.concat([ops.rotary_mul(turned, cos, sin, self.rotary_mode), kept], axis=-1)


class MLP(nn.Layer):
    def __init__(self, layout: ActivationLayout) -> None:
        super().__init__()
        config = layout.config
        self.gate_up_proj = layout.column((config.intermediate_size,) * 2, config.mlp_bias)
        self.down_proj = layout.row(config.intermediate_size, config.mlp_bias)
        self.tanh_gelu = ACTIVATIONS[config.hidden_act]

    def forward(self, x: Tensor) -> Tensor:
        fused = self.gate_up_proj(x)
        if self.tanh_gelu is None or 0 in fused.shape:
            return self.down_proj(ops.swiglu(fused))
        gate, up = paddle.split(fused, 2, axis=-1)
        return self.down_proj(ops.gelu(gate, self.tanh_gelu) * up)


class RouterTotals:
    """Each expert's summed probability, and then how often it was chosen.

    They are of this rank's tokens, so `record` must not take them for an output to compare.
    """

    def __init__(self, routes: Routes) -> None:
        chosen = cast(routes.chosen, routes.probability.dtype)
        self.values = paddle.concat([routes.probability, chosen])


class RoutedExperts(MixtureOfExperts):
    """Gives its router's totals in place of a loss, since transformers pools all the layers'."""

    def __init__(self, layout: ActivationLayout) -> None:
        config = layout.config
        super().__init__(
            config.hidden_size,
            config.moe_intermediate_size or config.intermediate_size,
            config.num_experts,
            config.num_experts_per_tok,
            layout.initializer(),
            normalize=config.norm_topk_prob,
            shared_intermediate_size=config.shared_expert_intermediate_size,
            gate_shared=config.shared_expert_intermediate_size > 0,
            **layout.expert_options,
        )
        self.is_balanced = config.router_aux_loss_coef > 0

    def _balance(self, routes: Routes) -> Any:
        return RouterTotals(routes) if self.is_balanced else None


def balancing_loss(totals: Tensor, top_k: int) -> Tensor:
    """From the sum of the blocks' totals. As in transformers, an even load gives `top_k`."""
    probability, chosen = paddle.split(totals, 2)
    none = paddle.zeros([0, top_k], "int64")
    routes = Routes(
        experts=none, weights=none, taken=chosen, chosen=chosen.detach(), probability=probability
    )
    return balance_loss(routes) * top_k


class Block(nn.Layer):
    def __init__(self, layout: ActivationLayout, index: int = 0) -> None:
        super().__init__()
        config = layout.config
        self.dropout, self.has_post_norms = config.residual_dropout, config.post_norms
        self.has_experts = config.num_experts > 0 and index not in config.dense_layers
        self.input_layernorm = layout.norm()
        self.self_attn = SelfAttention(layout, config.windows[index] if config.windows else None)
        self.post_attention_layernorm = layout.norm()
        if config.post_norms:
            self.pre_feedforward_layernorm = layout.norm()
            self.post_feedforward_layernorm = layout.norm()
        self.mlp = RoutedExperts(layout) if self.has_experts else MLP(layout)

    def forward(
        self,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        cache: ops.KeyValueCache | None = None,
        token_mask: Tensor | None = None,
        **hidden: Tensor,
    ) -> tuple[Tensor, RouterTotals | None]:
        """The activations, and the router's totals if they are to be balanced.

        `token_mask` is the experts'. `hidden` is attention's `segment_ids` or `mask`.
        """
        if cache is None and not (self.has_post_norms or (self.training and self.dropout)):
            out = whole_block.run_whole(self, (SelfAttention, MLP), x, cos, sin, hidden)
            if out is not None:
                return out, None
        attended = self.self_attn(self.input_layernorm(x), cos, sin, cache, **hidden)
        norm = self.post_attention_layernorm
        if self.has_post_norms:  # that name then means another norm
            attended, norm = norm(attended), self.pre_feedforward_layernorm
        normed, x = norm.add(x, self._dropped(attended))
        if self.has_experts:
            mixed, totals = self.mlp(normed, token_mask)
        else:
            mixed, totals = self.mlp(normed), None
        if self.has_post_norms:
            mixed = self.post_feedforward_layernorm(mixed)
        return x + self._dropped(mixed), totals

    def _dropped(self, x: Tensor) -> Tensor:
        return nn.functional.dropout(x, self.dropout) if self.training and self.dropout else x
