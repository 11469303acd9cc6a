"""Runs each tiny folder, and writes what it finds for transformers and peft to judge."""

import sys
from pathlib import Path

import numpy as np
import paddle

from vendor_layers import checkpoint, lora, models, mpu

IDS = np.random.default_rng(0).integers(0, 37, [2, 12])
IDS[:, 3:5] = 0, 5  # the padding tokens of the cases
LABELS = np.where(np.arange(12) % [[5], [7]] == 2, -100, IDS)
PROMPTS, NEW_TOKENS = [IDS[0, :7].tolist(), IDS[1, :2].tolist()], 4


def run(folder, out, sequence_parallel=False, adapts=True):
    model = models.from_pretrained(folder, sequence_parallel=sequence_parallel)
    found = {"answers": model.generate(PROMPTS, NEW_TOKENS, stop_tokens=[])}
    with paddle.no_grad():
        found["logits"] = model(IDS).numpy()
    reducer, loss = mpu.GradientReducer(model), model(IDS, LABELS)
    loss.backward()
    reducer.finish()
    found["loss"] = loss.item()
    for parameter in model.parameters():  # so that they are written as the weights are
        parameter.set_value(parameter.grad)
    checkpoint.export(out / "gradients", model, like=folder, progress=False)
    if adapts:
        paddle.seed(0)
        model = lora.attach(models.from_pretrained(folder), "all-linear", rank=2)
        optimizer = paddle.optimizer.Adam(0.03, parameters=model.parameters())
        model.forward_backward([(IDS, LABELS)])
        optimizer.step()
        with paddle.no_grad():
            found["adapted"] = model(IDS).numpy()
        lora.save(out / "adapter", model, base_model=str(folder), task_type="CAUSAL_LM")
        checkpoint.export(out / "merged", model, like=folder, progress=False)
    if paddle.distributed.get_rank() == 0:
        np.savez(out / "found.npz", **found)


if __name__ == "__main__":
    source, out, *cases = sys.argv[1:]
    mpu.initialize_model_parallel(paddle.distributed.get_world_size())
    for index, case in enumerate(cases):
        run(Path(source, case), Path(out, case), index % 2, paddle.get_device() == "cpu")
