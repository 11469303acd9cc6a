"""The same MLP and block in PyTorch: in one process, or as two DTensor ranks on gloo."""

from __future__ import annotations

import functools
import json
import sys
import tempfile
from collections.abc import Callable

import torch
import torch.distributed as dist
from timing import FFN, HEADS, HIDDEN, TOKENS, best_seconds
from torch import Tensor, nn
from torch.distributed.tensor import Replicate, Shard, init_device_mesh, parallel
from torch.nn import functional

WIDTH = HIDDEN // HEADS


class Mlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate, self.up = nn.Linear(HIDDEN, FFN, False), nn.Linear(HIDDEN, FFN, False)
        self.down = nn.Linear(FFN, HIDDEN, False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(HIDDEN, HIDDEN, False) for _ in range(4))
        self.cos, self.sin = torch.rand(2, TOKENS, WIDTH)

    def rotate(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * self.cos.to(x.dtype) + torch.cat([-second, first], -1) * self.sin.to(x.dtype)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            f(x).view(1, TOKENS, -1, WIDTH).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        mixed = functional.scaled_dot_product_attention(
            self.rotate(q), self.rotate(k), v, is_causal=True
        )
        return self.o(mixed.transpose(1, 2).reshape(TOKENS, -1))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.RMSNorm(HIDDEN, 1e-5), nn.RMSNorm(HIDDEN, 1e-5)
        self.attention, self.mlp = Attention(), Mlp()

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.first(x))
        return x + self.mlp(self.second(x))


def split(block: Block) -> None:
    """Tensor and sequence parallel, with one gather for each of attention and the MLP."""
    gather = functools.partial(
        parallel.PrepareModuleInput, input_layouts=Shard(0), desired_input_layouts=Replicate()
    )
    plan = {"attention": gather(), "mlp": gather()}
    for name in ("attention.q", "attention.k", "attention.v", "mlp.gate", "mlp.up"):
        plan[name] = parallel.ColwiseParallel()
    for name in ("attention.o", "mlp.down"):
        plan[name] = parallel.RowwiseParallel(output_layouts=Shard(0))
    for name in ("first", "second"):
        plan[name] = parallel.SequenceParallel(sequence_dim=0)
    parallel.parallelize_module(block, init_device_mesh("cpu", (2,)), plan)


def measure(rank: int, ranks: int, bfloat16: bool, folder: str) -> None:
    block, (values, grad) = Block(), torch.randn(2, TOKENS // ranks, HIDDEN)
    if ranks > 1:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
        split(block)

    def step(module: Callable[[Tensor], Tensor], low: bool = False) -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=low):
            out = module(values.detach().requires_grad_())
        out.backward(grad.to(out.dtype))
        block.zero_grad()

    functions = {"mlp": lambda: step(block.mlp), "block": lambda: step(block)}
    if bfloat16:
        functions["block bfloat16"] = lambda: step(block, True)
    times = best_seconds(functions, 10, together=dist.barrier if ranks > 1 else lambda: None)
    if rank == 0:
        print(json.dumps(times))
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    count, has_bfloat16 = int(sys.argv[1]), sys.argv[2] == "True"
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(measure, (count, has_bfloat16, scratch), count)
