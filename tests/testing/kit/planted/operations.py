"""Faults in the declared operations and in the terms of the loss."""

import numpy as np
import paddle

from planted.library import as_dense, fault, in_backward, overwrite, plant
from vendor_layers import ops
from vendor_layers.tensors import Function

rms, layer_norm, rotary, swiglu, gelu, attend, permute, unpermute = (
    ops.declarations()[name].portable
    for name in (
        *("rms_norm", "layer_norm", "rotary_mul", "swiglu", "gelu", "attention"),
        *("moe_token_permute", "moe_token_unpermute"),
    )
)


def finite(x):
    return paddle.where(paddle.isfinite(x), x, paddle.zeros_like(x))


def rstd_of(x, epsilon):
    return paddle.rsqrt((x * x).mean(-1, keepdim=True) + epsilon)


@fault("rms_norm", "sizes_of_width")
def the_norm_is_wrong_beyond_width_64(state, x, weight, epsilon):
    return x * rstd_of(x[..., :64], epsilon) * weight


@fault("rms_norm", "tiny_epsilon")
def the_norm_clamps_epsilon(state, x, weight, epsilon):
    return rms(x, weight, max(epsilon, 1e-8))


def through_float16(x):
    return x.astype("float32").astype("float16").astype("float32")


@fault("rms_norm", "plain-bfloat16")
def the_norm_computes_bfloat16_in_float16(state, x, weight, epsilon):
    return rms(through_float16(x), weight.astype("float32"), epsilon).astype(x.dtype)


@fault("attention", "plain-bfloat16")
def attention_computes_bfloat16_in_float16(state, query, key, value, *options):
    return attend(*map(through_float16, (query, key, value)), *options).astype(query.dtype)


@fault("attention", "large_products-float16")
def scores_overflow_before_they_are_scaled(state, query, key, value, *options):
    products = query[0, :, 0].detach().astype("float32") @ key[0, :, 0].detach().astype("float32").T
    out = attend(query, key, value, *options).astype("float32")
    return (out + 0 * through_float16(products).sum()).astype(query.dtype)


@fault("rms_norm", "plain-float32")
def a_weight_of_zeros_is_taken_for_none(state, x, weight, epsilon):
    return rms(x, weight if (weight != 0).any() else weight + 1, epsilon)


@fault("rms_norm", "huge-float32")
def the_weight_gradient_stops_at_4096_wide_rows(state, x, weight, epsilon):
    rows = x.reshape([-1, x.shape[-1]])
    parts = rms(rows[:4096], weight, epsilon), rms(rows[4096:], weight.detach(), epsilon)
    return paddle.concat(parts).reshape(x.shape)


@fault("rms_norm", "zero_row")
def the_norm_gives_a_row_of_zeros_no_gradient(state, x, weight, epsilon):
    return rms(x * (x != 0).any(-1, keepdim=True).astype(x.dtype), weight, epsilon)


@fault("rms_norm", "large-float16")
def the_norm_squares_in_float16(state, x, weight, epsilon):
    squares = x.astype("float32").square().astype(x.dtype).astype("float32")
    unit = x.astype("float32") * paddle.rsqrt(squares.mean(-1, keepdim=True) + epsilon)
    return (unit * weight.astype("float32")).astype(x.dtype)


@fault("rms_norm", "float32_weight-bfloat16")
def the_norm_has_the_dtype_of_its_weight(state, x, weight, epsilon):
    return rms(x, weight, epsilon).astype(weight.dtype)


@fault("rms_norm", "sizes_of_rows")
def the_weight_gradient_stops_at_32768_rows(state, x, weight, epsilon):
    rows = x.reshape([-1, x.shape[-1]])
    if len(rows) <= 32768:
        return rms(x, weight, epsilon)
    parts = rms(rows[:32768], weight, epsilon), rms(rows[32768:], weight.detach(), epsilon)
    return paddle.concat(parts).reshape(x.shape)


@fault("rms_norm", "plain")
def the_norm_has_no_gradient_if_its_input_is_frozen(state, x, weight, epsilon):
    return rms(x, weight.detach() if x.stop_gradient else weight, epsilon)


@fault("rms_norm", "plain")
def the_norm_skips_its_weight_in_inference(state, x, weight, epsilon):
    return rms(x, weight if paddle.is_grad_enabled() else paddle.ones_like(weight), epsilon)


@fault("rms_norm", "plain")
def the_norm_swallows_an_overflown_gradient(state, x, weight, epsilon):
    return in_backward(rms(x, weight, epsilon), finite)


@fault("rms_norm", "plain")
def backward_ignores_the_strides_of_its_gradient(state, x, weight, epsilon):
    return in_backward(rms(x, weight, epsilon), lambda grad: as_dense(grad).clone())


@fault("rms_norm", "plain")
def backward_overwrites_its_gradient(state, x, weight, epsilon):
    def use_as_scratch(grad):
        kept = grad.clone()
        overwrite(grad, grad * 2)
        return kept

    return in_backward(rms(x, weight, epsilon), use_as_scratch)


@fault("add_rms_norm", "plain")
def the_sum_is_left_in_the_residual(state, x1, x2, weight, epsilon):
    total = x1 + x2
    if not paddle.is_grad_enabled():
        overwrite(x2, total)
    return rms(total, weight, epsilon), rstd_of(total, epsilon).detach(), total


@fault("add_rms_norm", "plain")
def the_sum_carries_no_gradient(state, x1, x2, weight, epsilon):
    total = x1 + x2
    return rms(total, weight, epsilon), rstd_of(total, epsilon).detach(), total.detach()


@fault("add_rms_norm", "plain")
def the_statistic_lacks_epsilon(state, x1, x2, weight, epsilon):
    total = x1 + x2
    return rms(total, weight, epsilon), rstd_of(total, 0).detach(), total


@fault("layer_norm", "large_mean")
def the_variance_is_taken_in_one_pass(state, x, weight, bias, epsilon):
    mean = x.mean(-1, keepdim=True)
    variance = (x * x).mean(-1, keepdim=True) - mean * mean
    return (x - mean) * paddle.rsqrt(variance + epsilon) * weight + bias


@fault("layer_norm", "no_weight")
def the_bias_needs_a_weight(state, x, weight, bias, epsilon):
    return layer_norm(x, weight, None if weight is None else bias, epsilon)


@fault("gelu", "tanh")
def gelu_is_always_exact(state, x, approximate):
    return gelu(x, False)


@fault("gelu", "tail")
def gelu_cuts_its_tail_off(state, x, approximate):
    return gelu(x, approximate) * (x > -4.2).astype(x.dtype)


@fault("gelu", "graded-")
def gelu_is_linear_near_zero(state, x, approximate):
    return paddle.where(x.abs() < 1e-3, x / 2, gelu(x, approximate))


@fault("swiglu", "large_up")
def swiglu_clamps(state, x, y):
    return swiglu(x, y.clip(-100, 100))


@fault("swiglu", "one_input")
def swiglu_swaps_its_halves(state, x, y):
    return swiglu(*x.split(2, -1)[::-1]) if y is None else swiglu(x, y)


@fault("swiglu", "odd_width")
def swiglu_swallows_nan_in_its_last_lanes(state, x, y):
    out = swiglu(x, y)
    return paddle.concat([out[..., :32], finite(out[..., 32:])], -1)


class _SavesInTheBackend(Function):
    def __init__(self, state):
        self.state = state

    def forward(self, x, y):
        self.state["saved"] = x.detach(), y.detach()
        return swiglu(x, y), ()

    def backward(self, saved, grad):
        x, y = self.state["saved"]
        gate = paddle.nn.functional.sigmoid(x)
        return grad * y * gate * (1 + x * (1 - gate)), grad * x * gate


@fault("swiglu", "plain")
def swiglu_remembers_only_the_last_forward(state, x, y):
    return _SavesInTheBackend(state)(x, y)


@fault("rotary_mul", "plain")
def the_tables_are_cached_by_shape(state, x, cos, sin, mode):
    return rotary(x, *state.setdefault(tuple(cos.shape), (cos.clone(), sin.clone())), mode)


@fault("rotary_mul", "per_batch")
def the_tables_come_from_batch_0(state, x, cos, sin, mode):
    return rotary(x, cos[:1], sin[:1], mode)


@fault("rotary_mul", "sizes_of_length")
def positions_stop_at_4096(state, x, cos, sin, mode):
    if cos.shape[1] > 4096:
        cos = cos.index_select(paddle.arange(cos.shape[1]).clip(max=4095), 1)
    return rotary(x, cos, sin, mode)


@fault("attention", "mask_per_head")
def the_mask_comes_from_head_0(state, query, key, value, causal, mask, scale):
    return attend(query, key, value, causal, mask[:, :1], scale)


@fault("attention", "padding_mask")
def the_mask_comes_from_batch_0(state, query, key, value, causal, mask, scale):
    return attend(query, key, value, causal, mask[:1], scale)


@fault("attention", "boolean_mask")
def the_mask_is_cached_by_address(state, query, key, value, causal, mask, scale):
    return attend(
        query, key, value, causal, state.setdefault(id(mask), (mask, mask.clone()))[1], scale
    )


@fault("attention", "bias_per_head")
def causal_discards_the_mask(state, query, key, value, causal, mask, scale):
    return attend(query, key, value, causal, None if causal else mask, scale)


@fault("attention", "trained_mask")
def the_mask_gets_no_gradient(state, query, key, value, causal, mask, scale):
    return attend(query, key, value, causal, mask.detach(), scale)


@fault("attention", "decoding")
def causal_starts_at_the_top_left(state, query, key, value, causal, mask, scale):
    visible = paddle.to_tensor(np.tri(query.shape[1], key.shape[1], dtype=bool)[None, None])
    return attend(query, key, value, False, visible, scale)


@fault("attention", "grouped")
def grouped_heads_are_tiled(state, query, key, value, causal, mask, scale):
    times = [1, 1, query.shape[2] // key.shape[2], 1]
    return attend(query, key.tile(times), value.tile(times), causal, mask, scale)


@fault("attention", "wider_values")
def values_are_as_wide_as_keys(state, query, key, value, *rest):
    kept = (paddle.arange(value.shape[3]) < key.shape[3]).astype(value.dtype)
    return attend(query, key, value * kept, *rest)


@fault("attention", "blind_query")
def a_blind_query_attends_to_everything(state, query, key, value, causal, mask, scale):
    return attend(query, key, value, causal, (mask.astype("float32") - 1) * 1e9, scale)


@fault("attention", "zero_scale")
def a_scale_of_zero_means_the_default(state, query, key, value, causal, mask, scale):
    return attend(query, key, value, causal, mask, scale or query.shape[3] ** -0.5)


@fault("attention", "sizes_of_keys")
def only_the_last_2048_keys_count(state, query, key, value, causal, mask, scale):
    mask = None if mask is None else mask[..., -2048:]
    return attend(query, key[:, -2048:], value[:, -2048:], causal, mask, scale)


@fault("attention", "sizes_of_width")
def scores_stop_at_width_128(state, query, key, *rest):
    return attend(query[..., :128], key[..., :128], *rest)


@fault("attention", "plain")
def attention_swallows_nan(state, *arguments):
    return finite(attend(*arguments))


@fault("moe_token_permute", "sizes_of_tokens")
def token_numbers_have_16_bits(state, tokens, sources):
    return permute(tokens, sources % 65536)


@fault("moe_token_permute", "in_order")
def tokens_in_order_are_not_copied(state, tokens, sources):
    return tokens if sources.tolist() == list(range(len(tokens))) else permute(tokens, sources)


@fault("moe_token_unpermute", "dropped-")
def a_dropped_row_is_the_last_row(state, rows, index, probs):
    return unpermute(rows, index.clip(max=len(rows) - 1), probs)


@fault("moe_token_unpermute", "sizes_of_slots")
def only_8_experts_count(state, rows, index, probs):
    return unpermute(rows, index[:, :8], None if probs is None else probs[:, :8])


@fault("moe_token_unpermute", "unused_junk")
def junk_times_zero_is_nan(state, rows, index, probs):
    return (rows[index] * probs.unsqueeze(-1)).sum(1)


def terms(logits, target):
    peak = logits.detach().max(1)
    logits = logits - peak.unsqueeze(1)
    picked = logits.take_along_axis(target.clip(min=0).unsqueeze(1), 1).squeeze(1)
    picked = paddle.where(target >= 0, picked, paddle.zeros_like(picked))
    return paddle.stack([paddle.logsumexp(logits, 1), picked, logits.sum(1), peak], 1)


@fault("cross_entropy_terms", "no_targets")
def target_minus_1_is_the_last_logit(state, logits, target):
    return terms(logits, target % logits.shape[1])


@fault("cross_entropy_terms", "sizes_of_width")
def targets_have_16_bits(state, logits, target):
    return terms(logits, paddle.where(target < 0, target, target % 65536))


@fault("cross_entropy_terms", "plain")
def the_sum_of_logits_has_no_gradient(state, logits, target):
    return in_backward(terms(logits, target), lambda grad: grad * paddle.to_tensor([1.0, 1, 0, 0]))


def _unguarded(self, logits, target):
    return terms(logits, target)


plant(
    "an_ignored_nan_reaches_the_gradient",
    "^ParallelCrossEntropy-ignored_nan",
    cross_entropy_terms=_unguarded,
)
plant("a_masked_share_gives_nan", "^ParallelCrossEntropy-masked", cross_entropy_terms=_unguarded)
