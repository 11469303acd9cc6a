"""SmolLM2's greedy tokens, from a folder in PaddleNLP's format, with only retrofit() added."""

import json
import sys
from pathlib import Path

import numpy as np
import paddle
import tiny_models as tiny
from paddlenlp.transformers import LlamaForCausalLM

import vendor_layers

REFERENCE = Path(__file__).parent.parent / "reference" / "smollm2.json"


def assert_reference_tokens(model):
    model.eval()
    before = tiny.calls()
    cases = json.loads(REFERENCE.read_text())["cases"]
    for case in cases:
        ids = paddle.to_tensor([case["input_ids"]])
        tokens, _ = model.generate(
            ids,
            attention_mask=paddle.ones_like(ids),
            max_new_tokens=16,
            decode_strategy="greedy_search",
        )
        assert tokens[0].tolist() == case["greedy_ids"]
        with paddle.no_grad():
            loss = model(ids[:, :-1], labels=ids[:, 1:])[0]
        np.testing.assert_allclose(float(loss), case["mean_lm_loss"], rtol=1e-5)
    ran, passes = tiny.calls_since(before), len(cases) * 17
    assert (ran["attention"], ran["matmul"]) == (passes * 30, passes * (30 * 7 + 1))


if __name__ == "__main__":
    vendor_layers.retrofit()
    vendor_layers.mpu.initialize_model_parallel(3)
    assert_reference_tokens(
        LlamaForCausalLM.from_pretrained(
            sys.argv[1],
            dtype="float32",
            tensor_parallel_degree=paddle.distributed.get_world_size(),
            tensor_parallel_rank=paddle.distributed.get_rank(),
            tensor_parallel_output=False,
        )
    )
    print("matched")
