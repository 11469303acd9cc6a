"""Faults of a whole decoder, and of the choice of tokens."""

from planted.library import FAULTS, Fault, fault
from vendor_layers.backends.cpu import CpuBackend


def misreading(cases):
    """The function changes what the CPU's decoder is given."""

    def declare(change):
        def decoder(self, weights, comm):
            return CpuBackend.decoder(self, *change(weights, comm))

        backend = type(change.__name__, (CpuBackend,), {"decoder": decoder})
        FAULTS[change.__name__] = Fault(backend, f"^decoder-{cases}")

    return declare


def in_each_block(weights, change):
    return weights._replace(blocks=[block._replace(**change(block)) for block in weights.blocks])


@misreading("plain")
def a_decoder_sums_nothing_over_the_ranks(weights, comm):
    return weights, None


@misreading("normed_windowed")
def a_decoders_window_is_one_too_wide(weights, comm):
    return in_each_block(weights, lambda b: {"window": b.window and b.window + 1}), comm


@misreading("adapted")
def a_decoder_keeps_one_adapter_of_a_fused_layer(weights, comm):
    def change(block):
        return {"qkv": block.qkv._replace(adapters=block.qkv.adapters[:1])}

    return in_each_block(weights, change), comm


@misreading("nf4-")
def a_decoder_ignores_where_the_scales_start(weights, comm):
    return weights._replace(head=weights.head._replace(starts=None)), comm


@fault("choose_tokens", "greedy")
def a_tie_goes_to_the_last_token(state, logits, rules):
    values = logits.numpy()
    for row, rule in rules.items():
        rule.choose(values[row])
    return [values.shape[1] - 1 - int(values[row, ::-1].argmax()) for row in rules]


@fault("choose_tokens", "drawn")
def top_p_is_taken_without_top_k(state, logits, rules):
    rules = {row: r._replace(top_k=0) if r.top_p < 1 else r for row, r in rules.items()}
    return [rule.choose(logits.numpy()[row]) for row, rule in rules.items()]
