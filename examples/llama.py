"""A Llama built from vendor_layers. The same code runs on any mesh, on any device.

With experts it is Mixtral or Qwen2-MoE. Activations are `[tokens, hidden]`, with the batch's
sequences end to end. Under sequence parallel each rank holds a run of those tokens between the
blocks. The 2-D layers cut sequences, so they take `[sequence, batch, hidden]`. Parameter names
follow Hugging Face's, with two fused weights: `qkv_proj` and `gate_up_proj`.
"""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

import vendor_layers as vl
from vendor_layers import checkpoint, mpu, ops


@dataclasses.dataclass(frozen=True)
class Config:
    """Hugging Face's names, and then our choices about how to run."""

    vocab_size: int = 259
    hidden_size: int = 128
    intermediate_size: int = 352
    num_hidden_layers: int = 2
    num_attention_heads: int = 4
    num_key_value_heads: int = 2
    head_dim: int | None = None
    rms_norm_eps: float = 1e-5
    rope_theta: float = 10000.0
    tie_word_embeddings: bool = True
    initializer_range: float = 0.02
    qkv_bias: bool = False
    num_experts: int = 0
    num_experts_per_tok: int = 2
    norm_topk_prob: bool = True
    shared_expert_intermediate_size: int = 0
    router_aux_loss_coef: float = 0.01
    sequence_parallel: bool = False
    tp_2d: bool = False
    recompute: bool = False
    dropout: float = 0.0

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @classmethod
    def from_folder(cls, folder: Path) -> Config:
        stored = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
        rope = stored.get("rope_parameters") or stored.get("rope_scaling") or {}
        kind = stored.get("model_type")
        unsupported = {
            "model_type": kind not in ("llama", "mixtral", "qwen2_moe"),
            "sliding window": stored.get("use_sliding_window", stored.get("sliding_window")),
            "dense layers": stored.get("mlp_only_layers")
            or stored.get("decoder_sparse_step", 1) > 1,
            "rope scaling": rope.get("rope_type", rope.get("type", "default")) != "default",
            "biases": stored.get("attention_bias") or stored.get("mlp_bias"),
            "hidden_act": stored.get("hidden_act", "silu") != "silu",
        }
        if found := [name for name, differs in unsupported.items() if differs]:
            raise ValueError(f"This example is a plain Llama; {folder} differs in {found}.")
        defaults = {"num_key_value_heads": stored["num_attention_heads"], "rms_norm_eps": 1e-6}
        if kind == "mixtral":
            stored["num_experts"] = stored["num_local_experts"]
        elif kind == "qwen2_moe":
            defaults |= {"qkv_bias": True, "norm_topk_prob": False}
            stored["intermediate_size"] = stored["moe_intermediate_size"]
        stored = defaults | {"tie_word_embeddings": False} | stored | rope
        return cls(**{f.name: stored[f.name] for f in dataclasses.fields(cls) if f.name in stored})


def _start(config: Config) -> nn.initializer.Initializer:
    spread = config.initializer_range
    return nn.initializer.Normal(0.0, spread) if spread else nn.initializer.Constant(0.0)


def _column(config: Config, sizes: Sequence[int], has_bias: bool = False, **split: int) -> nn.Layer:
    arguments = config.hidden_size, sum(sizes), _start(config), has_bias
    if config.tp_2d:
        return vl.ColumnParallelLinear2D(*arguments, output_sizes=sizes, **split)
    layer = vl.ColumnSequenceParallelLinear if config.sequence_parallel else vl.ColumnParallelLinear
    return layer(*arguments, gather_output=False, output_sizes=sizes, **split)


def _row(config: Config, features: int, **split: int) -> nn.Layer:
    arguments = features, config.hidden_size, _start(config)
    if config.tp_2d:
        return vl.RowParallelLinear2D(*arguments, **split)
    layer = vl.RowSequenceParallelLinear if config.sequence_parallel else vl.RowParallelLinear
    return layer(*arguments, has_bias=False, input_is_parallel=True, **split)


def new_norm(config: Config) -> nn.Layer:
    if config.tp_2d:
        return vl.RMSNorm2D(config.hidden_size, config.rms_norm_eps)
    return ops.RMSNorm(config.hidden_size, config.rms_norm_eps)


def new_embedding(config: Config) -> nn.Layer:
    return vl.VocabParallelEmbedding(config.vocab_size, config.hidden_size, _start(config))


def rotary_tables(config: Config, start: int, length: int) -> tuple[Tensor, Tensor]:
    """cos and sin as `[1, length, 1, head width]`."""
    width = config.head_width
    frequencies = config.rope_theta ** (-np.arange(0, width, 2) / width)
    angles = np.arange(start, start + length)[None, :, None, None] * np.tile(frequencies, 2)
    dtype, device = paddle.get_default_dtype(), paddle.get_device()
    cos, sin = (paddle.to_tensor(f(angles), dtype, paddle.CPUPlace()) for f in (np.cos, np.sin))
    if device == "cpu":
        return cos, sin
    # A blocking copy would make the host wait for an accelerator.
    return cos.to(device, blocking=False), sin.to(device, blocking=False)


def _own_tokens(config: Config, ids: Tensor) -> Tensor:
    """This context rank's part of `[batch, sequence]`, in the order of the activations."""
    ids = mpu.get_batch_on_this_cp_rank(ids)
    return ids.t() if config.tp_2d else ids.flatten()


def embed(config: Config, embedding: nn.Layer, ids: Tensor, start: int = 0) -> tuple[Tensor, ...]:
    """What the first block takes: this rank's activations, and its rotary tables."""
    x, length = embedding(_own_tokens(config, ids)), ids.shape[1]
    positions = mpu.get_context_parallel_positions(length)
    if config.tp_2d:
        x, positions = mpu.scatter_to_2d_parallel_region(x), mpu.get_attention_positions(length)
    elif config.sequence_parallel:
        x = mpu.scatter_to_sequence_parallel_region(x)
    return x, *rotary_tables(config, start + positions.start, len(positions))


def logits_of(config: Config, hidden: Tensor, weight: Tensor) -> Tensor:
    """This rank's share of the vocabulary."""
    if config.tp_2d:
        hidden = mpu.gather_from_2d_parallel_region(hidden)
    return mpu.parallel_matmul(
        hidden, weight, config.tie_word_embeddings, sequence_parallel=config.sequence_parallel
    )


def loss_of(config: Config, logits: Tensor, balance: Tensor, targets: Tensor) -> Tensor:
    losses = mpu.vocab_parallel_cross_entropy(logits, _own_tokens(config, targets))
    return _whole_loss(config, losses, balance)


def _whole_loss(config: Config, losses: Tensor, balance: Tensor) -> Tensor:
    weight = config.router_aux_loss_coef / config.num_hidden_layers
    return mpu.context_parallel_loss(losses) + weight * balance


class Attention(nn.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.width, self.is_2d = config.head_width, config.tp_2d
        queries = config.num_attention_heads * self.width
        keys = config.num_key_value_heads * self.width
        # Whole heads only, and each query head on the same rank as its key-value head.
        heads = {"granularity": self.width, "kv_heads": config.num_key_value_heads}
        self.qkv_proj = _column(config, (queries, keys, keys), config.qkv_bias, **heads)
        self.o_proj = _row(config, queries, **heads)
        self.heads = [size // self.width for size in self.qkv_proj.output_sizes_per_partition]

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, cache: ops.KeyValueCache | None
    ) -> Tensor:
        fused = self.qkv_proj(x).transpose([1, 0, 2]) if self.is_2d else self.qkv_proj(x)
        fused = fused.reshape([-1, cos.shape[1], sum(self.heads), self.width])
        query, key, value = paddle.split(fused, self.heads, axis=2)
        query, key = ops.rotary_mul(query, cos, sin), ops.rotary_mul(key, cos, sin)
        if cache is not None:
            key, value = cache.append(key, value)
        group = mpu.get_attention_group() if self.is_2d else mpu.get_context_parallel_group()
        mixed = ops.attention(query, key, value, causal=True, group=group)
        if self.is_2d:
            return self.o_proj(mixed.reshape([0, 0, -1]).transpose([1, 0, 2]))
        return self.o_proj(mixed.reshape([-1, self.heads[0] * self.width]))


class MLP(nn.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.gate_up_proj = _column(config, (config.intermediate_size,) * 2)
        self.down_proj = _row(config, config.intermediate_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(ops.swiglu(self.gate_up_proj(x)))


def _experts(config: Config) -> nn.Layer:
    return vl.MixtureOfExperts(
        config.hidden_size,
        config.intermediate_size,
        config.num_experts,
        config.num_experts_per_tok,
        _start(config),
        normalize=config.norm_topk_prob,
        shared_intermediate_size=config.shared_expert_intermediate_size,
        gate_shared=config.shared_expert_intermediate_size > 0,
        sequence_parallel=config.sequence_parallel,
        tp_2d=config.tp_2d,
    )


class Block(nn.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.input_layernorm = new_norm(config)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = new_norm(config)
        self.mlp = _experts(config) if config.num_experts else MLP(config)
        self.config = config

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, cache: ops.KeyValueCache | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """With experts, also the loss that balances them."""
        attended = self._dropped(self.self_attn(self.input_layernorm(x), cos, sin, cache))
        norm = self.post_attention_layernorm
        if self.config.tp_2d:
            normed = norm(x := x + attended)
        else:
            normed, _, x = ops.add_rms_norm(x, attended, norm.weight, norm.epsilon)
        if not self.config.num_experts:
            return x + self._dropped(self.mlp(normed))
        mixed, balance = self.mlp(normed)
        return x + self._dropped(mixed), balance

    def _dropped(self, x: Tensor) -> Tensor:
        return (
            nn.functional.dropout(x, self.config.dropout)
            if self.training and self.config.dropout
            else x
        )


def through(
    config: Config, block: Callable[..., Any], x: Tensor, balance: Tensor, *others: Any
) -> tuple[Tensor, Tensor]:
    """The activations after a block, and the balancing losses so far."""
    out = mpu.checkpoint(block, x, *others) if config.recompute else block(x, *others)
    return (out[0], balance + out[1]) if config.num_experts else (out, balance)


class Decoder(nn.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = new_embedding(config)
        self.layers = nn.LayerList([Block(config) for _ in range(config.num_hidden_layers)])
        self.norm = new_norm(config)

    def forward(self, ids: Tensor, caches: Sequence[ops.KeyValueCache] | None = None) -> Tensor:
        return self.with_balance(ids, caches)[0]

    def with_balance(
        self, ids: Tensor, caches: Sequence[ops.KeyValueCache] | None = None
    ) -> tuple[Tensor, Tensor]:
        x, cos, sin = embed(self.config, self.embed_tokens, ids, caches[0].length if caches else 0)
        return self.blocks(x, cos, sin, paddle.zeros([], "float32"), caches)

    def blocks(
        self,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        balance: Tensor,
        caches: Sequence[ops.KeyValueCache] | None,
    ) -> tuple[Tensor, Tensor]:
        for block, cache in zip(self.layers, caches or itertools.repeat(None), strict=False):
            x, balance = through(self.config, block, x, balance, cos, sin, cache)
        return self.norm(x), balance


class Llama(nn.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.model = Decoder(config)
        self._replay: vl.Replay | None = None
        if not config.tie_word_embeddings:
            self.lm_head = vl.ColumnParallelLinear(
                config.hidden_size, config.vocab_size, _start(config)
            )

    @classmethod
    def from_pretrained(cls, folder: Path) -> Llama:
        """From a Hugging Face safetensors folder. Each rank reads only its own slices."""
        model = cls(dataclasses.replace(Config.from_folder(folder), initializer_range=0))
        checkpoint.load(folder, model)
        return model

    @property
    def head_weight(self) -> Tensor:
        return (self.model.embed_tokens if self.config.tie_word_embeddings else self.lm_head).weight

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        """The mean loss of predicting `targets` from `ids`: whole sequences, `[batch, length]`."""
        hidden, balance = self.model.with_balance(ids)
        config, own = self.config, _own_tokens(self.config, targets)
        mean = mpu.linear_cross_entropy(
            mpu.gather_from_2d_parallel_region(hidden) if config.tp_2d else hidden,
            self.head_weight,
            own,
            config.tie_word_embeddings,
            sequence_parallel=config.sequence_parallel,
            reduction="sum",
        ) * (1 / max(1, int(own.size)))  # Ascend divides by no number
        return _whole_loss(config, mean * paddle.ones(own.shape), balance)

    @paddle.no_grad()
    def next_logits(
        self,
        ids: Sequence[int],
        caches: Sequence[ops.KeyValueCache] | None,
        blocks: Callable[..., Any] | None = None,
    ) -> np.ndarray:
        if self.config.tp_2d or mpu.get_context_parallel_world_size() > 1:
            raise ValueError("This example decodes only without 2-D and context parallel.")
        start = caches[0].length if caches else 0
        inputs = embed(self.config, self.model.embed_tokens, paddle.to_tensor([ids]), start)
        hidden, _ = (blocks or self.model.blocks)(*inputs, paddle.zeros([], "float32"), caches)
        if self.config.sequence_parallel:
            hidden = mpu.gather_from_sequence_parallel_region(hidden)
        tied = self.config.tie_word_embeddings
        logits = mpu.parallel_matmul(hidden[-1:], self.head_weight, tied, False)
        return logits.astype("float32").numpy()[0]

    def generate(self, prompt: Sequence[int]) -> Iterator[int]:
        """Greedy tokens, without end. Every rank of the group must take the same number."""
        caches = [ops.KeyValueCache() for _ in self.model.layers]
        if self._replay is None or self._replay.function != self.model.blocks:
            self._replay = vl.Replay(self.model.blocks, self.model)  # it serves later texts too
        replay = self._replay if self._can_be_replayed() else None
        token = int(self.next_logits(list(prompt), caches).argmax())
        while True:
            yield token
            token = int(self.next_logits([token], caches, replay).argmax())

    def _can_be_replayed(self) -> bool:
        """Each of these would be refused, with a warning."""
        config = self.config
        return not (
            any((config.num_experts, config.sequence_parallel, config.recompute))
            or (config.dropout and self.training)
            or self.model.norm.weight.dtype != paddle.float32
            or any("lora_" in name for name, _ in self.named_parameters())
        )
