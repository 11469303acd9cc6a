"""A Llama built from vendor_layers. The same code runs at any tensor degree, on any device.

Activations are `[tokens, hidden]`, with the batch's sequences end to end. Under sequence parallel
each rank holds a run of those tokens between the blocks. Parameter names follow Hugging Face's,
with two fused weights: `qkv_proj` and `gate_up_proj`.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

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
    sequence_parallel: bool = False
    recompute: bool = False
    dropout: float = 0.0

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @classmethod
    def from_folder(cls, folder: Path) -> Config:
        stored = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
        rope = stored.get("rope_parameters") or stored.get("rope_scaling") or {}
        unsupported = {
            "model_type": stored.get("model_type") != "llama",
            "rope scaling": rope.get("rope_type", rope.get("type", "default")) != "default",
            "biases": stored.get("attention_bias") or stored.get("mlp_bias"),
            "hidden_act": stored.get("hidden_act", "silu") != "silu",
        }
        if found := [name for name, differs in unsupported.items() if differs]:
            raise ValueError(f"This example is a plain Llama; {folder} differs in {found}.")
        defaults = {"num_key_value_heads": stored["num_attention_heads"], "rms_norm_eps": 1e-6}
        stored = defaults | {"tie_word_embeddings": False} | stored | rope
        return cls(**{f.name: stored[f.name] for f in dataclasses.fields(cls) if f.name in stored})


def _start(config: Config) -> nn.initializer.Initializer:
    spread = config.initializer_range
    return nn.initializer.Normal(0.0, spread) if spread else nn.initializer.Constant(0.0)


def _column(config: Config, sizes: Sequence[int], **split: int) -> nn.Layer:
    layer = vl.ColumnSequenceParallelLinear if config.sequence_parallel else vl.ColumnParallelLinear
    return layer(
        config.hidden_size,
        sum(sizes),
        _start(config),
        gather_output=False,
        output_sizes=sizes,
        **split,
    )


def _row(config: Config, features: int, **split: int) -> nn.Layer:
    layer = vl.RowSequenceParallelLinear if config.sequence_parallel else vl.RowParallelLinear
    return layer(
        features,
        config.hidden_size,
        _start(config),
        has_bias=False,
        input_is_parallel=True,
        **split,
    )


def _norm(config: Config) -> ops.RMSNorm:
    return ops.RMSNorm(
        config.hidden_size, config.rms_norm_eps, sequence_parallel=config.sequence_parallel
    )


def rotary_tables(config: Config, start: int, length: int) -> tuple[Tensor, Tensor]:
    """cos and sin as `[1, length, 1, head width]`."""
    width = config.head_width
    frequencies = config.rope_theta ** (-np.arange(0, width, 2) / width)
    angles = np.tile(np.outer(np.arange(start, start + length), frequencies), 2)[None, :, None]
    dtype = paddle.get_default_dtype()
    both = paddle.to_tensor(np.stack([np.cos(angles), np.sin(angles)]), dtype, "cpu")
    # A blocking copy would make the host wait for an accelerator.
    cos, sin = both.to(paddle.get_device(), blocking=False)
    return cos, sin


class Attention(nn.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.width = config.head_width
        queries = config.num_attention_heads * self.width
        keys = config.num_key_value_heads * self.width
        # Whole heads only, and each query head on the same rank as its key-value head.
        heads = {"granularity": self.width, "kv_heads": config.num_key_value_heads}
        self.qkv_proj = _column(config, (queries, keys, keys), **heads)
        self.o_proj = _row(config, queries, **heads)
        self.heads = [size // self.width for size in self.qkv_proj.output_sizes_per_partition]

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, cache: ops.KeyValueCache | None
    ) -> Tensor:
        fused = self.qkv_proj(x).reshape([-1, cos.shape[1], sum(self.heads), self.width])
        query, key, value = paddle.split(fused, self.heads, axis=2)
        query, key = ops.rotary_mul(query, cos, sin), ops.rotary_mul(key, cos, sin)
        if cache is not None:
            key, value = cache.append(key, value)
        mixed = ops.attention(query, key, value, causal=True)
        return self.o_proj(mixed.reshape([-1, self.heads[0] * self.width]))


class MLP(nn.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.gate_up_proj = _column(config, (config.intermediate_size,) * 2)
        self.down_proj = _row(config, config.intermediate_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(ops.swiglu(self.gate_up_proj(x)))


class Block(nn.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.input_layernorm = _norm(config)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = _norm(config)
        self.mlp = MLP(config)
        self.config = config

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, cache: ops.KeyValueCache | None = None
    ) -> Tensor:
        attended = self.self_attn(self.input_layernorm(x), cos, sin, cache)
        norm = self.post_attention_layernorm
        normed, _, x = ops.add_rms_norm(x, self._dropped(attended), norm.weight, norm.epsilon)
        return x + self._dropped(self.mlp(normed))

    def _dropped(self, x: Tensor) -> Tensor:
        if not (self.training and self.config.dropout):
            return x
        # Ranks with the same tokens need the same mask, and ranks with others need their own.
        with mpu.get_rng_tracker().fork() if self.config.sequence_parallel else nullcontext():
            return nn.functional.dropout(x, self.config.dropout)


class Decoder(nn.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = vl.VocabParallelEmbedding(
            config.vocab_size, config.hidden_size, _start(config)
        )
        self.layers = nn.LayerList([Block(config) for _ in range(config.num_hidden_layers)])
        self.norm = _norm(config)

    def forward(self, ids: Tensor, caches: Sequence[ops.KeyValueCache] | None = None) -> Tensor:
        cos, sin = rotary_tables(self.config, caches[0].length if caches else 0, ids.shape[1])
        x = self.embed_tokens(ids.flatten())
        if self.config.sequence_parallel:
            x = mpu.scatter_to_sequence_parallel_region(x)
        for index, block in enumerate(self.layers):
            if self.config.recompute and caches is None:
                x = mpu.checkpoint(block, x, cos, sin)
            else:
                x = block(x, cos, sin, caches[index] if caches else None)
        return self.norm(x)


class Llama(nn.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.model = Decoder(config)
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
        """The mean loss of predicting `targets` from `ids`, both `[batch, sequence]`."""
        logits = mpu.parallel_matmul(
            self.model(ids),
            self.head_weight,
            transpose_y=self.config.tie_word_embeddings,
            sequence_parallel=self.config.sequence_parallel,
        )
        return mpu.vocab_parallel_cross_entropy(logits, targets.flatten()).mean()

    @paddle.no_grad()
    def next_logits(self, ids: Sequence[int], caches: Sequence[ops.KeyValueCache]) -> np.ndarray:
        hidden = self.model(paddle.to_tensor([ids]), caches)
        if self.config.sequence_parallel:
            hidden = mpu.gather_from_sequence_parallel_region(hidden)
        tied = self.config.tie_word_embeddings
        logits = mpu.parallel_matmul(hidden[-1:], self.head_weight, tied, False)
        return logits.astype("float32").numpy()[0]

    def generate(self, prompt: Sequence[int]) -> Iterator[int]:
        """Greedy tokens, without end. Every rank of the group must take the same number."""
        caches = [ops.KeyValueCache() for _ in self.model.layers]
        ids = list(prompt)
        while True:
            ids = [int(self.next_logits(ids, caches).argmax())]
            yield ids[0]
