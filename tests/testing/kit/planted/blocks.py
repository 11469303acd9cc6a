"""Faults in blocks of attention: in their statistics, their gradients and their dropout."""

import math
from dataclasses import replace

import paddle

from planted.library import fault, plant
from vendor_layers.backend import AttentionResult, Refusal
from vendor_layers.ops.attention import portable_blocks

PACKED = Refusal("no documents or windows")


def block(query, key, value, options):
    return AttentionResult(*portable_blocks.forward(query, key, value, options))


def gradients(query, key, value, options, whole, grad):
    return portable_blocks.gradients(query, key, value, options, whole, grad, False)


@fault("attention_block", "plain")
def the_log_sum_exp_is_to_base_two(state, *call):
    out, peak, total = block(*call)
    return out, (peak + total.log()) / math.log(2), paddle.ones_like(total)


@fault("attention_block", "plain")
def the_peak_is_taken_before_the_scale(state, *call):
    out, peak, total = block(*call)
    return out, peak / call[3].scale, total


@fault("attention_block", "plain")
def the_statistics_have_the_heads_first(state, *call):
    out, *statistics = block(*call)
    return out, *(x.transpose([0, 2, 1, 3]).reshape(x.shape) for x in statistics)


@fault("attention_block", "lowest_bias")
def a_bias_swallows_the_total(state, *call):
    out, peak, total = block(*call)
    return out, peak + total.log(), paddle.ones_like(total)


@fault("attention_block", "blind_queries")
def a_blind_query_has_a_log_sum_exp_of_zero(state, *call):
    out, peak, total = block(*call)
    return out, portable_blocks.finite_or_zero(peak), portable_blocks.at_least_some(total)


@fault("attention_block", "documents")
def a_block_ignores_its_documents(state, *call):
    return block(*call)


@fault("attention_block", "dropout")
def dropout_is_ignored(state, query, key, value, options):
    return block(query, key, value, replace(options, dropout=0.0))


@fault("attention_block", "dropout")
def dropout_has_a_fixed_seed(state, query, key, value, options):
    return block(query, key, value, replace(options, seed=0))


@fault("attention_block", "dropout")
def dropout_does_not_scale_up_what_it_keeps(state, *call):
    out, peak, total = block(*call)
    return out * (1 - call[3].dropout), peak, total


@fault("attention_block", "dropout")
def all_rows_of_the_batch_drop_alike(state, query, key, value, options):
    rows = [block(query[[n]], key[[n]], value[[n]], options) for n in range(len(query))]
    return [paddle.concat(parts) for parts in zip(*rows, strict=True)]


@fault("attention_block_gradients", "plain")
def backward_uses_the_blocks_own_statistics(state, *call):
    return gradients(*call[:4], block(*call[:4])._replace(out=call[4].out), call[5])


@fault("attention_block_gradients", "plain")
def backward_uses_the_blocks_own_output(state, *call):
    return gradients(*call[:4], call[4]._replace(out=block(*call[:4]).out), call[5])


@fault("attention_block_gradients", "plain")
def backward_takes_the_peak_for_the_log_sum_exp(state, *call):
    return gradients(*call[:4], call[4]._replace(total=paddle.ones_like(call[4].total)), call[5])


def plant_with_forward(name, cases, backward):
    def forward(self, *call):
        return PACKED if call[3].is_packed else block(*call)

    plant(name, cases, attention_block=forward, attention_block_gradients=backward)


plant_with_forward(
    "backward_drops_other_weights",
    "^attention_block_gradients-dropout",
    lambda self, *call: gradients(*call[:3], replace(call[3], seed=1), *call[4:]),
)
plant_with_forward(
    "only_forward_takes_dropout",
    "^attention_block_gradients-dropout",
    lambda self, *call: Refusal("no dropout") if call[3].dropout else gradients(*call),
)
