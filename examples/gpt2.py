"""GPT-2 in plain Paddle layers, with Hugging Face's names. Only the plan knows of any ranks.

vendor-layers run --ranks 3 examples/gpt2.py distilbert/distilgpt2 "The lighthouse" --export out
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from types import SimpleNamespace

import paddle
from paddle import Tensor, nn
from tokenizers import Tokenizer

import vendor_layers as vl
from vendor_layers import checkpoint, models, mpu


class Attention(nn.Layer):
    def __init__(self, config: SimpleNamespace) -> None:
        super().__init__()
        self.width = config.n_embd // config.n_head
        self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd)
        self.c_proj = nn.Linear(config.n_embd, config.n_embd)

    def forward(self, x: Tensor) -> Tensor:
        fused = self.c_attn(x).reshape([0, 0, -1, self.width]).transpose([0, 2, 1, 3])
        query, key, value = paddle.split(fused, 3, axis=1)
        scores = paddle.matmul(query, key, transpose_y=True) * self.width**-0.5
        future = paddle.triu(paddle.full(scores.shape[2:], -1e9), 1)
        mixed = paddle.matmul(nn.functional.softmax(scores + future), value)
        return self.c_proj(mixed.transpose([0, 2, 1, 3]).flatten(2))


class Block(nn.Layer):
    def __init__(self, config: SimpleNamespace) -> None:
        super().__init__()
        width, inner = config.n_embd, getattr(config, "n_inner", None) or 4 * config.n_embd
        self.ln_1 = nn.LayerNorm(width, config.layer_norm_epsilon)
        self.attn = Attention(config)
        self.ln_2 = nn.LayerNorm(width, config.layer_norm_epsilon)
        self.mlp = nn.Sequential(
            ("c_fc", nn.Linear(width, inner)),
            ("act", nn.GELU(approximate=True)),
            ("c_proj", nn.Linear(inner, width)),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class Transformer(nn.Layer):
    def __init__(self, config: SimpleNamespace) -> None:
        super().__init__()
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.wpe = nn.Embedding(config.n_positions, config.n_embd)
        self.h = nn.Sequential(*[Block(config) for _ in range(config.n_layer)])
        self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)

    def forward(self, ids: Tensor) -> Tensor:
        return self.ln_f(self.h(self.wte(ids) + self.wpe(paddle.arange(ids.shape[1]))))


class Head(nn.Layer):
    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self.weight = table

    def forward(self, x: Tensor) -> Tensor:
        return paddle.matmul(x, self.weight, transpose_y=True)


class GPT2(nn.Layer):
    def __init__(self, config: SimpleNamespace) -> None:
        super().__init__()
        self.transformer = Transformer(config)
        self.lm_head = Head(self.transformer.wte.weight)

    def forward(self, ids: Tensor) -> Tensor:
        return self.lm_head(self.transformer(ids))


def from_pretrained(folder: Path) -> GPT2:
    config = SimpleNamespace(**json.loads((folder / "config.json").read_bytes()))
    with paddle.LazyGuard():
        model = GPT2(config)
    head_width = config.n_embd // config.n_head
    plan = {
        "*.wte": "embedding",
        "*.attn.c_attn": vl.Colwise(output_sizes=[config.n_embd] * 3, granularity=head_width),
        "*.attn.c_proj": vl.Rowwise(granularity=head_width),
        "*.mlp.c_fc": "colwise",
        "*.mlp.c_proj": "rowwise",
        "lm_head": "head",
    }
    checkpoint.load(folder, vl.parallelize(model, plan))
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a folder or a hub name")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=16, help="how many to generate")
    parser.add_argument("--export", type=Path, metavar="FOLDER", help="write the model out again")
    arguments = parser.parse_args()
    folder = models.folder_of(arguments.model)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if not (ids := tokenizer.encode(arguments.prompt).ids):
        parser.error("Give a prompt that is not empty.")

    mpu.initialize_model_parallel(paddle.distributed.get_world_size())
    model = from_pretrained(folder)
    with paddle.no_grad():
        for _ in range(arguments.tokens):
            ids.append(model(paddle.to_tensor([ids]))[0, -1].argmax().item())
    if paddle.distributed.get_rank() == 0:
        print(tokenizer.decode(ids))
    if arguments.export:
        checkpoint.export(arguments.export, model, like=folder)


if __name__ == "__main__":
    main()
