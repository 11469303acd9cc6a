"""Times a SmolLM2-135M training step in PaddleNLP, with and without `retrofit()`.

    pip install ".[paddlenlp]"
    python benchmarks/paddlenlp_step.py

A step is forward, backward and the optimizer's update, in float32. Both models are the same
unmodified `LlamaForCausalLM`, in one process, on every core that the process may use. Their steps
alternate, so that a busy machine slows both alike.
"""

import argparse
import contextlib
import os
import statistics
import tempfile
import time
from pathlib import Path

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
os.environ.setdefault("OMP_NUM_THREADS", str(CORES))  # Paddle's own default is one thread

import numpy as np  # noqa: E402
import paddle  # noqa: E402
from harness import smollm2  # noqa: E402
from paddlenlp.transformers import LlamaForCausalLM  # noqa: E402
from paddlenlp.utils.log import logger  # noqa: E402

import vendor_layers  # noqa: E402

OPTIMIZERS = {"adamw": paddle.optimizer.AdamW, "sgd": paddle.optimizer.SGD}


class Run:
    def __init__(self, name, context, folder, optimizer):
        self.name, self.context = name, context
        with context():
            self.model = LlamaForCausalLM.from_pretrained(
                folder, convert_from_torch=True, dtype="float32"
            )
        self.model.train()
        self.optimizer = OPTIMIZERS[optimizer](1e-5, parameters=self.model.parameters())
        self.losses, self.passes, self.steps = [], [], []

    def step(self, ids):
        with self.context():
            start = time.perf_counter()
            loss = self.model(ids[:, :-1], labels=ids[:, 1:])[0]
            loss.backward()
            self.passes.append(time.perf_counter() - start)
            self.optimizer.step()
            self.optimizer.clear_grad()
            self.steps.append(time.perf_counter() - start)
        self.losses.append(float(loss))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="a local folder (default: download SmolLM2-135M)")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--steps", type=int, default=5, help="timed steps, after one to warm up")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adamw")
    options = parser.parse_args()
    if options.tokens < 1 or options.steps < 1:
        parser.error("--tokens and --steps must be at least 1")
    logger.set_level("ERROR")
    folder = options.model or smollm2()
    with tempfile.TemporaryDirectory() as scratch:  # PaddleNLP writes its conversion there
        for file in Path(folder).iterdir():
            (Path(scratch) / file.name).symlink_to(file.resolve())
        plain = Run("PaddleNLP", contextlib.nullcontext, scratch, options.optimizer)
        ours = Run("with retrofit()", vendor_layers.retrofit, scratch, options.optimizer)
    size = (1, options.tokens + 1)
    ids = paddle.to_tensor(
        np.random.default_rng(0).integers(plain.model.config.vocab_size, size=size)
    )
    for _ in range(options.steps + 1):
        plain.step(ids)
        ours.step(ids)
    np.testing.assert_allclose(ours.losses, plain.losses, rtol=1e-3, err_msg="The losses differ")

    print(
        f"{options.tokens} tokens, float32, {options.optimizer}, "
        f"{os.environ['OMP_NUM_THREADS']} threads, median of {options.steps} steps"
    )
    print(f"{'':16}{'whole step':>12}{'forward and backward':>24}{'last loss':>12}")
    medians = []
    for run in (plain, ours):
        step, passes = statistics.median(run.steps[1:]), statistics.median(run.passes[1:])
        medians.append((step, passes))
        print(f"{run.name:16}{step:10.2f} s{passes:22.2f} s{run.losses[-1]:12.4f}")
    step, passes = np.divide(*medians)
    print(f"{'ratio':16}{step:10.2f} x{passes:22.2f} x")


if __name__ == "__main__":
    main()
