"""Writes GPT-2's logits before and after a step of LoRA, and what that step has made."""

import sys
from pathlib import Path

import gpt2
import numpy as np
import paddle

from vendor_layers import checkpoint, lora, mpu

folder, out = map(Path, sys.argv[1:3])
ids = paddle.to_tensor([list(map(int, sys.argv[3:]))])
mpu.initialize_model_parallel(paddle.distributed.get_world_size())
mpu.model_parallel_manual_seed(0)
model = lora.attach(gpt2.from_pretrained(folder), ["c_attn", "c_proj"])
before = model(ids)
paddle.nn.functional.cross_entropy(before, ids).backward()
paddle.optimizer.AdamW(5e-3, parameters=model.parameters()).step()
lora.save(out / "adapter", model)
checkpoint.export(out / "out", model, like=folder)
both = [before.numpy()[0], model(ids).numpy()[0]]
if paddle.distributed.get_rank() == 0:
    np.save(out / "logits.npy", both)
