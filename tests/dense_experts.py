"""A mixture of experts as a loop over all of them, on Paddle's own operators."""

import math

import numpy as np
import paddle
from paddle.nn import functional


def swiglu_expert(x, gate_up, down):
    gate, up = paddle.chunk(x @ gate_up, 2, axis=1)
    return (functional.silu(gate) * up) @ down


def dense(x, weights, top_k, normalize=True, capacity=math.inf, **_):
    probabilities = functional.softmax(x @ weights["gate.weight"].t())
    tokens, count = probabilities.shape
    chosen = np.zeros((tokens, count))
    np.put_along_axis(chosen, np.argsort(-probabilities.numpy(), 1)[:, :top_k], 1, 1)
    shares = probabilities * paddle.to_tensor(chosen)
    shares = shares / shares.sum(1, keepdim=True) if normalize else shares
    shares = shares * paddle.to_tensor(1.0 * (chosen.cumsum(0) <= capacity))
    stacks = weights["experts.gate_up_proj"], weights["experts.down_proj"]
    out = sum(
        shares[:, e : e + 1] * swiglu_expert(x, stacks[0][e], stacks[1][e]) for e in range(count)
    )
    if "shared_expert_gate.weight" in weights:
        own = (weights[f"shared_expert.{name}_proj.weight"] for name in ("gate_up", "down"))
        gate = functional.sigmoid(x @ weights["shared_expert_gate.weight"].t())
        out = out + gate * swiglu_expert(x, *own)
    return out, count * (paddle.to_tensor(chosen.mean(0) / top_k) * probabilities.mean(0)).sum()
