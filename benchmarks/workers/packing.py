"""Attention over packed documents: the seconds of each layout, or the peak bytes of one."""

from __future__ import annotations

import json
import sys
from functools import partial

import paddle
from paddle import Tensor
from timing import HEADS, best_seconds, forget_peak, peak_bytes, resident_bytes

from vendor_layers import ops

DOCUMENTS, LENGTH = 16, 512
LAYOUTS = "16 rows", "one row", "one row, with a dense mask"


def inputs(layout: str, length: int = LENGTH) -> list[Tensor]:
    rows = [DOCUMENTS, length] if layout == "16 rows" else [1, DOCUMENTS * length]
    return [paddle.randn([*rows, HEADS, 64]) for _ in range(3)]


def attend(layout: str, three: list[Tensor]) -> None:
    three, tokens = [x.detach() for x in three], three[0].shape[1]
    for x in three:
        x.stop_gradient = False
    ids = paddle.arange(tokens).unsqueeze(0) * DOCUMENTS // tokens
    if layout == "16 rows":
        out = ops.attention(*three, causal=True)
    elif layout == "one row":
        out = ops.attention(*three, causal=True, segment_ids=ids)
    else:
        out = ops.attention(*three, causal=True, mask=ids == ids.t())
    out.sum().backward()


def peak(layout: str) -> int:
    attend(layout, inputs(layout, 2))
    before = resident_bytes()
    forget_peak()
    attend(layout, inputs(layout))
    return peak_bytes() - before


def seconds() -> dict[str, float]:
    return best_seconds({name: partial(attend, name, inputs(name)) for name in LAYOUTS}, 7)


if __name__ == "__main__":
    print(json.dumps(peak(sys.argv[1]) if sys.argv[1:] else seconds()))
