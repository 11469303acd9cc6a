"""Our side of benchmarks/meshes.py. The first argument names the part."""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import paddle
from axes_sizes import EXPERT_WIDTH, EXPERTS, MESSAGE_FLOATS, TOP_K
from decoder_block import new_block, tables_for
from paddle import Tensor, nn
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer
from timing import HIDDEN, TOKENS, best_seconds, forget_peak, peak_bytes, resident_bytes

import vendor_layers as vl
from vendor_layers import mpu, ops
from vendor_layers.backends.cpu.libraries import load_onednn
from vendor_layers.mesh.parallel_group import ParallelGroup

RANKS = paddle.distributed.get_world_size()


def barrier_of(group: object) -> Callable[[], object]:
    return functools.partial(ParallelGroup(group).comm.gather_integers, 0)


def bare_matmuls(rows_of_experts: Sequence[int]) -> Callable[[], None]:
    """Three products for each weight of each expert, straight on oneDNN, into existing memory."""
    gemm, calls = load_onednn().gemm, []

    def add(
        letters: Sequence[bytes], a: np.ndarray, b: np.ndarray, k: int, like: np.ndarray
    ) -> None:
        out = np.ones_like(like)
        operands = a.ctypes.data, a.shape[1], b.ctypes.data, b.shape[1]
        arguments = *letters, *out.shape, k, 1.0, *operands, 0.0, out.ctypes.data, out.shape[1]
        calls.append((arguments, (a, b, out)))

    for rows in rows_of_experts:
        for inner, outer in (HIDDEN, 2 * EXPERT_WIDTH), (EXPERT_WIDTH, HIDDEN):
            shapes = (rows, inner), (inner, outer), (rows, outer)
            x, weight, grad = (paddle.randn(shape).numpy() for shape in shapes)
            add((b"N", b"N"), x, weight, inner, grad)
            add((b"N", b"T"), grad, weight, outer, x)
            add((b"T", b"N"), x, grad, rows, weight)

    def run() -> None:
        for arguments, _ in calls:
            gemm(*arguments)

    return run


def experts() -> dict[str, float]:
    mpu.initialize_model_parallel(expert_parallel_size=RANKS)
    mpu.model_parallel_manual_seed(0)
    layer = vl.MixtureOfExperts(HIDDEN, EXPERT_WIDTH, EXPERTS, TOP_K)
    reducer, counts = mpu.GradientReducer(layer), []
    values, grad = (paddle.randn([TOKENS // RANKS, HIDDEN]) for _ in range(2))

    def step() -> None:
        x = values.detach()
        x.stop_gradient = False
        paddle.autograd.backward(layer(x), [grad, paddle.ones([])])
        reducer.finish()
        layer.clear_gradients(set_to_zero=False)

    hook = layer.experts.register_forward_pre_hook(lambda _, inputs: counts.extend(inputs[1]))
    step()
    hook.remove()
    functions = {"ours": step, "bare matmuls": bare_matmuls(counts)}
    return best_seconds(functions, 10, together=barrier_of(mpu.get_data_parallel_group()))


def all_to_all() -> dict[str, float]:
    mpu.initialize_model_parallel()
    group, x = mpu.get_data_parallel_group(), paddle.zeros([MESSAGE_FLOATS])
    functions = {"ours": functools.partial(ParallelGroup(group).comm.all_to_all, x)}
    return best_seconds(functions, 20, calls=200, together=barrier_of(group))


class Stage(nn.Layer):
    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.block, self.tables = new_block(), tables_for(tokens)

    def forward(self, x: Tensor) -> Tensor:
        x.stop_gradient = False  # so that the first stage has as much to do as the others
        return self.block(x, *self.tables)[0]


def pipeline(count: int) -> dict[str, float]:
    mpu.initialize_model_parallel(1, RANKS)
    tokens = TOKENS // count
    model = PipelineLayer([LayerDesc(Stage, tokens)] * RANKS, loss_fn=lambda out, _: out.mean())
    schedule = mpu.pipeline_schedule(model, count)
    inputs = [paddle.randn([tokens, HIDDEN]) for _ in range(count)]

    def step() -> None:
        schedule.forward_backward_pipeline([inputs, inputs])
        model.clear_gradients(set_to_zero=False)

    def alone() -> None:
        for x in inputs:
            model(x.detach()).backward(x)
        model.clear_gradients(set_to_zero=False)

    barrier = barrier_of(mpu.get_pipeline_model_parallel_group())
    return best_seconds({"ours": step, "a stage's work alone": alone}, 5, together=barrier)


def outbox_bytes() -> int:
    """What a rank has sent waits in a file in memory, which is not in its resident set. A rank
    has its peer's open too, so this is the larger."""
    links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    files = [link.stat() for link in links if "memfd:vendor_layers" in str(link.readlink())]
    mapped = Path("/proc/self/maps").read_text()
    return max((x.st_blocks * 512 for x in files if f" {x.st_ino} " not in mapped), default=0)


def context(tokens: int) -> dict[str, int]:
    mpu.initialize_model_parallel(context_parallel_size=RANKS)
    model = vl.models.CausalLM(vl.models.Config(256, 512, 1408, 2, 8, tie_word_embeddings=True))
    ids = paddle.randint(256, shape=[1, tokens])
    model(ids[:, :64], ids[:, :64]).backward()  # the weights' gradients are no activations
    before = resident_bytes()
    forget_peak()
    loss = model(ids, ids)
    grown = {"kept for backward": resident_bytes() - before}
    loss.backward()
    grown["at the peak"] = peak_bytes() - before + outbox_bytes()
    peers = ParallelGroup(mpu.get_context_parallel_group())
    return {
        kind: max(peers.tell(size, kind)) if RANKS > 1 else size for kind, size in grown.items()
    }


def attention(tokens: int, heads: int) -> dict[str, float]:
    mpu.initialize_model_parallel(context_parallel_size=RANKS)
    group = mpu.get_context_parallel_group()
    *values, grad = (paddle.randn([1, tokens // RANKS, heads, 64]) for _ in range(4))

    def step(method: str | None) -> None:
        inputs = [x.detach() for x in values]
        for x in inputs:
            x.stop_gradient = False
        ops.attention(*inputs, causal=True, group=group, method=method).backward(grad)

    if RANKS == 1:
        return best_seconds({"one rank": functools.partial(step, None)}, 5)
    functions = {method: functools.partial(step, method) for method in ("ring", "ulysses")}
    return best_seconds(functions, 5, together=barrier_of(group))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (experts, all_to_all, pipeline, context, attention)}
    print(json.dumps(parts[sys.argv[1]](*map(int, sys.argv[2:]))))
