"""SmolLM2's greedy decoding, prompt included: "ours", "transformers", "llama.cpp" or "limit"."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from timing import serve

PROMPT = [504, 33059, 40061, 30324, 260, 24224, 284, 3680, 338]
EIGHT_PROMPTS = [PROMPT[row:] + PROMPT[:row] for row in range(8)]
LONG_PROMPT = np.random.default_rng(0).integers(49152, size=512).tolist()
NEW_TOKENS = 64
THREADS = int(os.environ.get("OMP_NUM_THREADS", 1))
Tasks = dict[str, Callable[[], object]]


def tasks_of(generate: Callable[[list[int], int], list[int]]) -> Tasks:
    return {
        "decode": partial(generate, PROMPT, NEW_TOKENS),
        "prompt": partial(generate, LONG_PROMPT, 1),
    }


def ours(folder: Path, kind: str) -> Tasks:
    import paddle

    from vendor_layers import models, mpu

    mpu.initialize_model_parallel(paddle.distributed.get_world_size())
    model = models.from_pretrained(folder, None if kind == "float32" else kind)
    generate = partial(model.generate, stop_tokens=[])
    batch = {"eight rows": partial(generate, EIGHT_PROMPTS, NEW_TOKENS)}
    return tasks_of(lambda prompt, count: generate([prompt], count)[0]) | batch


def transformers(folder: Path, kind: str) -> Tasks:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, kind))

    @torch.inference_mode()
    def generate(prompt: list[int], count: int) -> list[int]:
        options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
        return model.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()

    return tasks_of(generate)


def llama_cpp(folder: Path, kind: str) -> Tasks:
    from gguf_file import write_gguf
    from llama_cpp import Llama, llama_get_logits_ith

    with tempfile.TemporaryDirectory() as scratch:
        write_gguf(folder, path := Path(scratch, "model.gguf"), kind)
        options = {"n_threads": THREADS, "n_threads_batch": THREADS, "n_ctx": len(LONG_PROMPT)}
        # Flash attention is faster, and the default of llama.cpp's own programs.
        model = Llama(str(path), use_mmap=False, flash_attn=True, verbose=False, **options)

    def generate(prompt: list[int], count: int) -> list[int]:
        model.reset()
        tokens: list[int] = []
        while len(tokens) < count:
            model.eval(tokens[-1:] or prompt)
            logits = np.ctypeslib.as_array(llama_get_logits_ith(model.ctx, -1), [model.n_vocab()])
            tokens.append(int(logits.argmax()))
        return tokens

    return tasks_of(generate)


def limit(folder: Path, size: str) -> Tasks:
    """Reads that many bytes for each token, with NumPy's quickest reduction on every thread."""
    shares = [np.ones(int(size) // THREADS, "uint8") for _ in range(THREADS)]
    threads = ThreadPoolExecutor(THREADS)

    def read() -> None:
        list(threads.map(lambda x: [x.max() for _ in range(NEW_TOKENS)], shares))

    return {"decode": read}


if __name__ == "__main__":
    who = {"ours": ours, "transformers": transformers, "llama.cpp": llama_cpp, "limit": limit}
    serve(who[sys.argv[1]](Path(sys.argv[2]), sys.argv[3]))
