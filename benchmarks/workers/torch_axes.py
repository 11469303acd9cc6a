"""The peers of benchmarks/meshes.py: transformers' Mixtral layer, and PyTorch's all-to-all."""

from __future__ import annotations

import functools
import json
import sys
import tempfile

import torch
import torch.distributed as dist
from axes_sizes import EXPERT_WIDTH, EXPERTS, MESSAGE_FLOATS, TOP_K
from timing import HIDDEN, TOKENS, best_seconds


def experts() -> None:
    from transformers import MixtralConfig
    from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

    torch.manual_seed(0)
    values, grad = torch.randn(2, 1, TOKENS, HIDDEN)
    sizes = {"num_local_experts": EXPERTS, "num_experts_per_tok": TOP_K}
    config = MixtralConfig(hidden_size=HIDDEN, intermediate_size=EXPERT_WIDTH, **sizes)
    layer = MixtralSparseMoeBlock(config)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, 0, 0.02)

    def step(implementation: str) -> None:
        config._experts_implementation = implementation
        layer(values.detach().requires_grad_()).backward(grad)
        layer.zero_grad()

    ways = {f"transformers, {way}": functools.partial(step, way) for way in ("eager", "grouped_mm")}
    print(json.dumps(best_seconds(ways, 5)))


def all_to_all(rank: int, folder: str) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    call = functools.partial(dist.all_to_all_single, *torch.zeros(2, MESSAGE_FLOATS))
    times = best_seconds({"PyTorch on gloo": call}, 20, calls=200, together=dist.barrier)
    if rank == 0:
        print(json.dumps(times))
    dist.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1] == "experts":
        experts()
    else:
        with tempfile.TemporaryDirectory() as scratch:
            torch.multiprocessing.spawn(all_to_all, (scratch,), 2)
