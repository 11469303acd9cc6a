"""Continue a prompt with a Hugging Face Llama, split over all the ranks.

vendor-layers run --ranks 2 examples/generate.py "The lighthouse keeper"
"""

from __future__ import annotations

import argparse
import itertools

import paddle
from llama import Llama
from published import folder_of
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from vendor_layers import mpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a hub name"
    )
    parser.add_argument("--tokens", type=int, default=48, help="how many to generate")
    arguments = parser.parse_args()
    folder = folder_of(arguments.model)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompt = tokenizer.encode(arguments.prompt).ids
    if not prompt or arguments.tokens < 0:
        parser.error("Give a prompt that is not empty, and --tokens of 0 or more.")

    mpu.initialize_model_parallel(paddle.distributed.get_world_size())
    model = Llama.from_pretrained(folder)
    stream = DecodeStream(skip_special_tokens=True)
    generated = itertools.islice(model.generate(prompt), arguments.tokens)
    is_first = paddle.distributed.get_rank() == 0
    for token in itertools.chain(prompt, generated):
        if is_first:
            print(stream.step(tokenizer, token) or "", end="", flush=True)
    if is_first:
        print()


if __name__ == "__main__":
    main()
