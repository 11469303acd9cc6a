"""SmolLM2's greedy decoding in float32, prompt included: "ours", or "transformers"."""

from __future__ import annotations

import itertools
import json
import sys
from collections.abc import Callable
from pathlib import Path

from timing import best_seconds

PROMPT = [504, 33059, 40061, 30324, 260, 24224, 284, 3680, 338]
NEW_TOKENS = 64


def ours(folder: Path) -> Callable[[], list[int]]:
    import paddle
    from llama import Llama

    from vendor_layers import mpu

    mpu.initialize_model_parallel(paddle.distributed.get_world_size())
    model = Llama.from_pretrained(folder)
    return lambda: list(itertools.islice(model.generate(PROMPT), NEW_TOKENS))


def transformers(folder: Path) -> Callable[[], list[int]]:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None}

    @torch.inference_mode()
    def generate() -> list[int]:
        return model.generate(torch.tensor([PROMPT]), **options)[0, len(PROMPT) :].tolist()

    return generate


if __name__ == "__main__":
    decode = {"ours": ours, "transformers": transformers}[sys.argv[1]](Path(sys.argv[2]))
    seconds = best_seconds({"decode": decode}, 4)["decode"]
    print(json.dumps({"rate": NEW_TOKENS / seconds, "tokens": decode()}))
