"""The plug-in under AddressSanitizer, with Paddle's verbose logging on."""

import subprocess

import paddle
import pytest
import ranks

JOB = """
import paddle, paddle.distributed as dist
import vendor_layers as vl
from vendor_layers import mpu, ops
mpu.initialize_model_parallel(2)
model = paddle.nn.Sequential(
    ops.RMSNorm(256, sequence_parallel=True),
    vl.ColumnSequenceParallelLinear(256, 512, gather_output=False),
    vl.RowSequenceParallelLinear(512, 256, input_is_parallel=True),
)
optimizer = paddle.optimizer.AdamW(parameters=model.parameters(), multi_precision=True)
model, optimizer = paddle.amp.decorate(model, optimizer, "O2", "bfloat16", master_grad=True)
reducer = mpu.GradientReducer(model)
for _ in range(2):
    x = model(paddle.ones([3, 256], "bfloat16")).reshape([1, 3, 2, 128])
    x = ops.rotary_mul(x, *[paddle.ones([1, 3, 1, 128])] * 2)
    ops.attention(x, x[:, :2], x[:, :2], causal=True).tanh().sum().backward()
    reducer.step(optimizer, max_norm=1.0)
paddle.ones([64]).to("cpu", blocking=False)
gathered = []
dist.all_gather(gathered, paddle.ones([4]), sync_op=False).wait()
dist.all_reduce(paddle.ones([4]), sync_op=False)
paddle.device.synchronize()
print("done")
"""


@pytest.mark.exhaustive  # it compiles the plug-in again
def test_training_leaves_the_heap_sound(tmp_path, monkeypatch):
    def library(name):
        return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()

    (tmp_path / "job.py").write_text(JOB)
    monkeypatch.setenv("CXX", "g++ -fsanitize=address")
    variables = {
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
        # Paddle frees the attribute names of any custom operator with the wrong kind of delete.
        "ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0:new_delete_type_mismatch=0",
        "LD_LIBRARY_PATH": paddle.sysconfig.get_lib(),  # the sanitizer's dlopen forgets the rpath
        "PYTHONPATH": str(ranks.TESTS.parent),  # without quick_start, so that all is freed at exit
        "GLOG_v": "6",
        "GLOG_minloglevel": "0",
        "FLAGS_NPU_MC2": "1",
    }
    outcome = ranks.run(tmp_path / "job.py", 2, emulate="npu", env=variables)
    assert all("done" in text for text in outcome.stdout)
    assert "daemon loop done" not in outcome.stderr[0]  # to log at exit can crash a store's thread
