"""PaddleFormers on real ranks. Without PaddleFormers these fail: they never skip."""

import importlib
import sys
import warnings

import pytest

import vendor_layers


@pytest.mark.ranks(1, initialize=False)  # a process that has not imported the library
def test_imported_after_retrofit():
    assert "paddleformers" not in sys.modules
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*is tested with")
        handle = vendor_layers.retrofit()
    with handle:
        library = importlib.import_module("paddleformers.transformers")
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        config = library.LlamaConfig(vocab_size=8, num_hidden_layers=1, **sizes)
        layer = library.LlamaForCausalLM(config).model.layers[0].mlp.up_proj
        assert type(layer) is vendor_layers.Linear
        head = sys.modules["paddleformers.nn.criterion.loss_utils"]
        original = head.parallel_matmul.__wrapped__
    assert type(library.LlamaForCausalLM(config).model.layers[0].mlp.up_proj) is not type(layer)
    assert head.parallel_matmul is original
