"""An AdamW step of SmolLM2 on 512 tokens for each rank: at a level, "plain", or with "fsdp2"."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

import numpy as np
from timing import serve

RANK = int(os.environ["PADDLE_TRAINER_ID"])
ROW = np.random.default_rng(RANK).integers(49152, size=(1, 512))
Tasks = dict[str, Callable[[], object]]


def ours(folder: str, level: str) -> Tasks:
    import paddle
    from paddle.distributed import sharding

    import vendor_layers as vl
    from vendor_layers.paddle_internals.runs import run_of

    vl.mpu.initialize_model_parallel()
    model, row = vl.models.from_pretrained(folder), paddle.to_tensor(ROW)
    optimizer = paddle.optimizer.AdamW(1e-5, parameters=model.parameters())
    if level != "plain":
        model, optimizer, _ = sharding.group_sharded_parallel(model, optimizer, level)

    def step() -> float:
        optimizer.clear_grad(False)
        (loss := model(row, row)).backward()
        optimizer.step()
        return loss.item()

    def held() -> int:
        """After backward: the memory behind the weights, their runs, gradients and state."""
        optimizer.clear_grad(False)
        model(row, row).backward()
        tensors = [x for p in model.parameters() for x in (p, run_of(p), p.grad)]
        tensors += optimizer.state_dict().values()
        filled = (x for x in tensors if isinstance(x, paddle.Tensor) and x._is_initialized())
        return sum({x.data_ptr() - x._offset(): x._holder_size() for x in filled}.values())

    return {"step": step, "held": held}


def fsdp2(folder: str) -> Tasks:
    import torch
    import transformers
    from torch.distributed.fsdp import fully_shard

    store = f"file://{os.environ['TURNS_ADDRESS']}.store"
    torch.distributed.init_process_group("gloo", store, rank=RANK, world_size=2)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
    mesh, row = torch.distributed.init_device_mesh("cpu", (2,)), torch.from_numpy(ROW)
    for layer in [*model.model.layers, model]:
        fully_shard(layer, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step() -> float:
        optimizer.zero_grad()
        (loss := model(row, labels=row, use_cache=False).loss).backward()
        optimizer.step()
        return loss.item()

    return {"step": step}


if __name__ == "__main__":
    serve(fsdp2(sys.argv[1]) if sys.argv[2] == "fsdp2" else ours(*sys.argv[1:]))
