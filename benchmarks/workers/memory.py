"""Growth of the resident set in bytes: for "attention" on some tokens, or for "parameters"."""

from __future__ import annotations

import ctypes
import json
import re
import sys
from pathlib import Path

import paddle
from llama import Config, Llama

from vendor_layers import mpu, ops


def resident(field: str = "VmRSS") -> int:
    ctypes.CDLL(None).malloc_trim(0)
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def attend(tokens: int) -> None:
    inputs = [paddle.rand([1, tokens, 16, 64]) for _ in range(3)]
    for x in inputs:
        x.stop_gradient = False
    ops.attention(*inputs, causal=True).sum().backward()


def attention_peak(tokens: int) -> int:
    attend(8)
    before = resident()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    attend(tokens)
    return resident("VmHWM") - before


def parameters() -> int:
    mpu.initialize_model_parallel(paddle.distributed.get_world_size())
    Llama(Config())
    before = resident()
    model = Llama(Config(32000, 1024, 2816, 4, 16, 16))
    grown = resident() - before
    del model
    return grown


if __name__ == "__main__":
    print(
        json.dumps(
            parameters() if sys.argv[1] == "parameters" else attention_peak(int(sys.argv[2]))
        )
    )
