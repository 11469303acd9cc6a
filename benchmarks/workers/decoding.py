"""SmolLM2's greedy decoding, prompt included: "ours", "transformers", "llama.cpp" or "limit"."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from timing import serve

PROMPT = [504, 33059, 40061, 30324, 260, 24224, 284, 3680, 338]
NEW_TOKENS = 64
THREADS = int(os.environ.get("OMP_NUM_THREADS", 1))
Decoder = Callable[[], object]


def ours(folder: Path, kind: str) -> Decoder:
    import paddle

    from vendor_layers import models, mpu

    mpu.initialize_model_parallel(paddle.distributed.get_world_size())
    model = models.from_pretrained(folder, None if kind == "float32" else kind)
    return lambda: model.generate([PROMPT], NEW_TOKENS, stop_tokens=[])[0]


def transformers(folder: Path, kind: str) -> Decoder:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, kind))
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None}

    @torch.inference_mode()
    def generate() -> list[int]:
        return model.generate(torch.tensor([PROMPT]), **options)[0, len(PROMPT) :].tolist()

    return generate


def llama_cpp(folder: Path, kind: str) -> Decoder:
    from gguf_file import write_gguf
    from llama_cpp import Llama, llama_get_logits_ith

    with tempfile.TemporaryDirectory() as scratch:
        write_gguf(folder, path := Path(scratch, "model.gguf"), kind)
        options = {"n_threads": THREADS, "n_threads_batch": THREADS, "n_ctx": 256}
        model = Llama(str(path), use_mmap=False, verbose=False, **options)

    def generate() -> list[int]:
        model.reset()
        tokens: list[int] = []
        while len(tokens) < NEW_TOKENS:
            model.eval(tokens[-1:] or PROMPT)
            logits = np.ctypeslib.as_array(llama_get_logits_ith(model.ctx, -1), [model.n_vocab()])
            tokens.append(int(logits.argmax()))
        return tokens

    return generate


def limit(folder: Path, size: str) -> Decoder:
    """Reads that many bytes for each token, with NumPy's quickest reduction on every thread."""
    shares = [np.ones(int(size) // THREADS, "uint8") for _ in range(THREADS)]
    threads = ThreadPoolExecutor(THREADS)
    return lambda: (
        list(threads.map(lambda x: [x.max() for _ in range(NEW_TOKENS)], shares)) and None
    )


if __name__ == "__main__":
    who = {"ours": ours, "transformers": transformers, "llama.cpp": llama_cpp, "limit": limit}
    serve({"decode": who[sys.argv[1]](Path(sys.argv[2]), sys.argv[3])})
