"""An unmodified PaddleNLP model on the emulated NPU. Arguments: the import order, a reference."""

import importlib
import pickle
import sys
from pathlib import Path

import numpy as np
import paddle
from paddle_custom_device import npu

import vendor_layers

order, reference = sys.argv[1:]
if order == "before":
    importlib.import_module("paddlenlp")
assert ("paddlenlp" in sys.modules) == (order == "before")
vendor_layers.retrofit()
tiny = importlib.import_module("tiny_models")
tiny.start_fleet()

for family, options, (loss, gradients) in pickle.loads(Path(reference).read_bytes()):
    model = tiny.build(family, 2, sequence_parallel=True, **options)
    npu.calls.clear()
    before = tiny.calls()
    with paddle.amp.auto_cast(dtype="float16"):
        found = model(**tiny.tensors(tiny.batch()))[0]
    forward = dict(npu.calls)
    # One block has five column layers and two row layers.
    assert (forward["fused_allgather_mm"], forward["fused_mm_reduce_scatter"]) == (5, 2), forward
    assert (forward["rms_norm_npu"], forward["fused_rope"]) == (3, 2), forward
    assert forward["flash_attention_npu"] == 1, forward
    found.backward()
    # Under LoRA nothing before the first three column layers wants a gradient.
    fused = 7, 4 if "lora" in options else 7
    assert (npu.calls["fused_allgather_mm"], npu.calls["fused_mm_reduce_scatter"]) == fused
    ours = tiny.calls_since(before)  # PaddleNLP can also call those operators itself
    assert (ours["all_gather_matmul"], ours["matmul_reduce_scatter"]) == fused
    np.testing.assert_allclose(float(found), loss, rtol=1e-3)
    tiny.assert_arrays(model, tiny.gradients(model), gradients, tolerance=5e-3)
    print("matched", family, "lora" in options)
