"""Faults in a communicator."""

import numpy as np
import paddle

from planted.library import as_dense, overwrite, plant
from vendor_layers.backends.cpu.shared_memory import SharedMemoryCommunicator


def fault(method, cases):
    """The function is the communicator's `method`. It gets the right one, and a dict for state."""

    def declare(function):
        def call(self, *arguments, **options):
            right = getattr(super(faulty, self), method)
            return function(right, vars(self).setdefault("state", {}), *arguments, **options)

        faulty = type("Faulty", (SharedMemoryCommunicator,), {method: call})
        plant(function.__name__, f"^{cases}", communicator=lambda self, group: faulty(group))

    return declare


@fault("run_all_reduce", "all_reduce-plain")
def all_reduce_always_overwrites(right, state, call, x, op, _):
    return right(call, x, op, True)


@fault("run_all_reduce", "all_reduce-plain")
def all_reduce_ignores_strides(right, state, call, x, *rest):
    return right(call, as_dense(x), *rest)


@fault("run_all_reduce", "all_reduce-plain-int64")
def integers_are_summed_as_doubles(right, state, call, x, *rest):
    return right(call, x.astype("float64"), *rest).astype(x.dtype)


@fault("run_all_reduce", "all_reduce-plain-float64")
def doubles_are_summed_as_floats(right, state, call, x, *rest):
    return right(call, x.astype("float32"), *rest).astype(x.dtype)


@fault("run_all_reduce", "all_reduce-negative_max")
def max_starts_from_zero(right, state, call, x, op, reuse):
    out = right(call, x, op, reuse)
    return out.clip(min=0) if op == "max" else out


@fault("run_all_reduce", "all_reduce-huge")
def only_the_first_4_mb_are_reduced(right, state, call, x, *rest):
    out = right(call, x, *rest).flatten()
    out[2**20 :] = x.flatten()[2**20 :]
    return out.reshape(x.shape)


@fault("run_all_reduce", "all_reduce-plain")
def a_sum_swallows_nan(right, state, call, x, *rest):
    return right(call, paddle.to_tensor(np.nan_to_num(x.numpy())), *rest)


@fault("run_all_reduce", "all_reduce-many")
def a_counter_of_calls_wraps(right, state, call, x, *rest):
    state["calls"] = state.get("calls", 0) + 1
    out = right(call, x, *rest)
    return out if state["calls"] % 256 else x.clone()


@fault("start_all_reduce", "all_reduce-two_started")
def only_one_sum_can_be_under_way(right, state, x):
    state["pending"] = right(x)
    return lambda: state["pending"]()


@fault("run_all_gather", "all_gather-plain")
def all_gather_returns_its_buffer(right, state, *arguments):
    out = right(*arguments)
    buffer = state.setdefault(tuple(out.shape), out)
    overwrite(buffer, out)
    return buffer


@fault("run_all_gather", "all_gather-extremes-bfloat16")
def bfloat16_travels_as_float16(right, state, call, x, sizes):
    return (
        right(call, x.astype("float32").astype("float16"), sizes).astype("float32").astype(x.dtype)
    )


@fault("start_reduce_scatter", "reduce_scatter-uneven_started")
def a_started_scatter_reverses_its_sizes(right, state, x, sizes=None):
    return right(x, sizes and sizes[::-1])


@fault("run_broadcast", "broadcast-plain")
def the_source_is_always_rank_0(right, state, call, x, source):
    return right(call, x, 0)


@fault("run_broadcast", "broadcast-plain")
def broadcast_fills_its_input(right, state, call, x, source):
    out = right(call, x, source)
    if x.is_contiguous():
        overwrite(x, out)
    return out


@fault("run_planned_all_to_all", "all_to_all-sizes_of_width")
def all_to_all_loses_the_end_of_a_long_row(right, state, *arguments):
    out = right(*arguments)
    if out.shape[0] and out.shape[1] > 32767:
        out[:, 32767:] = 0
    return out


@fault("run_transfer", "send-plain")
def a_transfer_loses_its_last_row(right, state, call, x, source, destination):
    right(call, x[:-1] if x.ndim else x, source, destination)


@fault("run_started_transfers", "start_transfers-two_started")
def started_transfers_are_received_newest_first(right, state, batch):
    waits = state.setdefault("waits", [])
    waits.append(right(batch))
    return lambda: waits.pop()()


@fault("run_read_note", "post_note-plain-int64")
def a_note_is_read_twice(right, state, call, source):
    return state.setdefault("first", right(call, source))


@fault("gather_integers", "gather_integers-plain-int64")
def lengths_have_32_bits(right, state, value):
    return right(value % 2**32 if value > 0 else value)


@fault("gather_integers", "gather_integers-plain-int64")
def lengths_are_remembered(right, state, value):
    return state.setdefault(value, right(value))
