"""Prints the greedy tokens of each reference prompt, and what ran."""

import itertools
import json
import sys
from pathlib import Path

import paddle
from llama import Llama

import vendor_layers as vl

vl.mpu.initialize_model_parallel(paddle.distributed.get_world_size())
model = Llama.from_pretrained(Path(sys.argv[1]))
prompts = json.loads(sys.argv[2])
tokens = [list(itertools.islice(model.generate(prompt), 16)) for prompt in prompts]
held = sum(parameter.size for parameter in model.parameters())
print(json.dumps({"tokens": tokens, "parameters": int(held), "report": vl.explain().to_dict()}))
