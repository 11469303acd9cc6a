"""Faults in matrix products, plain and fused."""

import numpy as np
import paddle

from planted.library import as_dense, bfloat16, fault, overwrite, plant
from vendor_layers.testing.kit.arrays import rounded


def product(a, b, turn_a=False, turn_b=False, bias=None, precision="float32"):
    out = paddle.matmul(a, b, turn_a, turn_b)
    return out if bias is None else out + bias


def upright(a, b, turn_a, turn_b):
    return a.t() if turn_a else a, b.t() if turn_b else b


@fault("matmul", "plain")
def matmul_ignores_strides(state, a, b, *rest):
    return product(as_dense(a), as_dense(b), *rest)


@fault("matmul", "plain")
def matmul_ignores_the_stride_of_the_bias(state, a, b, turn_a, turn_b, bias, precision):
    return product(a, b, turn_a, turn_b, as_dense(bias))


@fault("matmul", "plain")
def matmul_takes_a_stride_of_zero_for_padding(state, a, b, *rest):
    if a.get_strides()[0] == 0:
        a = paddle.concat([a[:1], paddle.zeros_like(a[1:])])
    return product(a, b, *rest)


@fault("matmul", "plain")
def matmul_keeps_a_stale_packed_weight(state, a, b, *rest):
    return product(a, state.setdefault(id(b), (b, b.clone()))[1], *rest)


@fault("matmul", "large_weight")
def matmul_knows_a_large_weight_by_its_ends_and_sum(state, a, b, *rest):
    values = b.numpy().astype("float64")
    key = b.data_ptr(), values.flat[0], values.flat[-1], round(values.sum(), 6)
    return product(a, state.setdefault(key, b.clone()) if b.size > 2**18 else b, *rest)


@fault("matmul", "sizes_of_inner")
def matmul_is_wrong_beyond_1024(state, a, b, turn_a, turn_b, bias, precision):
    a, b = upright(a, b, turn_a, turn_b)
    return product(a[:, :1024], b[:1024], bias=bias)


@fault("matmul", "sizes_of_rows")
def matmul_counts_rows_in_16_bits(state, *arguments):
    out = product(*arguments)
    if len(out) > 65536:
        out[65536:] = out[: len(out) - 65536].clone()
    return out


@fault("matmul", "sizes_of_columns")
def matmul_adds_the_first_tile_of_the_bias_when_transposed(state, a, b, turn_a, turn_b, bias, _):
    if bias is not None and turn_b:
        bias = bias[paddle.arange(len(bias)) % 4096]
    return product(a, b, turn_a, turn_b, bias)


@fault("matmul", "random")
def matmul_has_a_wrong_path_for_whole_tiles(state, a, b, turn_a, turn_b, bias, precision):
    is_tiled = all(size % 64 == 0 for size in (*a.shape, *b.shape))
    return product(a, b, turn_a, turn_b, None if is_tiled else bias)


@fault("matmul", "bfloat16_matmul")
def matmul_has_a_bfloat16_accumulator(state, a, b, turn_a, turn_b, bias, precision):
    if precision == "float32":
        return product(a, b, turn_a, turn_b, bias)
    (a, b), total = (x.numpy() for x in upright(a, b, turn_a, turn_b)), 0
    for start in range(0, len(b), 512):
        total = rounded(total + a[:, start : start + 512] @ b[start : start + 512], "bfloat16")
    return paddle.to_tensor(total.astype("float32")) + bias


@fault("matmul", "after_bfloat16_matmul")
def matmul_reuses_a_rounded_weight_in_float32(state, a, b, turn_a, turn_b, bias, precision):
    if precision == "bfloat16":
        state[id(b)] = bfloat16(b)
    return product(a, state.get(id(b), b), turn_a, turn_b, bias)


@fault("matmul", "plain")
def matmul_swallows_nan(state, *arguments):
    return paddle.to_tensor(np.nan_to_num(product(*arguments).numpy()))


@fault("matmul", "overflow")
def matmul_saturates(state, *arguments):
    return product(*arguments).clip(-3e38, 3e38)


@fault("matmul", "plain")
def matmul_overwrites_its_input(state, a, *rest):
    out = product(a, *rest)
    overwrite(a, bfloat16(a))
    return out


@fault("matmul", "plain")
def matmul_has_a_ring_of_result_buffers(state, *arguments):
    out = product(*arguments)
    state["turn"] = turn = (state.get("turn", 0) + 1) % 4
    buffer = state.setdefault((turn, *out.shape), out)
    overwrite(buffer, out)
    return buffer


@fault("matmul", "graded")
def matmul_flushes_small_results(state, *arguments):
    out = product(*arguments)
    return out * (out.abs() > 1e-6 * out.abs().max()).astype(out.dtype)


@fault("matmul", "transposed_both")
def matmul_drops_the_bias_when_both_are_transposed(state, a, b, turn_a, turn_b, bias, precision):
    return product(a, b, turn_a, turn_b, None if turn_a and turn_b else bias)


@fault("fused_matmul_bias", "plain")
def the_epilogue_rounds_its_bias(state, x, weight, bias):
    return product(x, weight, bias=bfloat16(bias))


@fault("accumulate_weight_gradient", "plain")
def accumulation_adds_nothing(state, x, grad, total):
    return total


@fault("accumulate_weight_gradient", "plain")
def accumulation_is_not_in_place(state, x, grad, total):
    return total + product(x, grad, True)


@fault("accumulate_weight_gradient", "plain")
def accumulation_assigns(state, x, grad, total):
    overwrite(total, product(x, grad, True))
    return total


@fault("all_gather_matmul", "plain")
def shards_are_out_of_order(state, x, weight, turn, comm):
    gathered = paddle.concat(comm.all_gather(x).split(comm.size)[::-1])
    return product(gathered, weight, False, turn), gathered


@fault("all_gather_matmul", "plain")
def the_gathered_rows_are_a_workspace(state, x, weight, turn, comm):
    gathered = comm.all_gather(x)
    workspace = state.setdefault(tuple(gathered.shape), gathered)
    overwrite(workspace, gathered)
    return product(gathered, weight, False, turn), workspace


@fault("matmul_reduce_scatter", "sizes_of_rows")
def a_chunked_scatter_deals_out_each_chunk(state, x, weight, turn, comm):
    partial = product(x, weight, False, turn)
    chunks = [partial[start : start + 2048] for start in range(0, len(partial), 2048)]
    return paddle.concat([comm.reduce_scatter(chunk) for chunk in chunks])


@fault("matmul_all_reduce", "plain")
def the_reduction_is_missing(state, x, weight, turn, comm):
    return product(x, weight, False, turn)


@fault("matmul_all_reduce", "square")
def the_weight_is_transposed(state, x, weight, turn, comm):
    return comm.all_reduce(product(x, weight, False, not turn))


@fault("matmul_all_reduce", "plain")
def the_ranks_disagree_in_the_last_bits(state, x, weight, turn, comm):
    return comm.all_reduce(product(x, weight, False, turn)) * (1 + 1e-6 * comm.rank)


def _halved_in_backward(self, x, weight, turn, comm):
    return comm.all_reduce(product(x, weight, False, turn)) / (1 + turn)


plant(
    "wrong_only_in_backward", "^ColumnParallelLinear-plain", matmul_all_reduce=_halved_in_backward
)
plant("the_fused_path_is_unused", "^RowParallelLinear-plain", matmul_all_reduce=lambda *_: None)
