"""The NPU backend on the emulator, at two ranks on devices 2 and 3."""

import contextlib
import sys
from collections import Counter
from unittest import mock

import paddle
import pytest
import ranks
from paddle.distributed import fleet
from support import close, draw, fill, reference, share, tensor, variables, whole

import vendor_layers as vl
from vendor_layers import mpu, ops
from vendor_layers.backends.npu import MC2ColumnSeqParallelLinear, MC2RowSeqParallelLinear, limits
from vendor_layers.comm import mailboxes
from vendor_layers.errors import BackendError
from vendor_layers.mesh.parallel_group import ParallelGroup

npu = ranks.stand_in("paddle_custom_device.npu")
pytestmark = pytest.mark.ranks(2, emulate="npu", devices=[2, 3])

MC2 = {"FLAGS_NPU_MC2": " True ", "VENDOR_LAYERS_NPU_CHIP": "a2"}


@contextlib.contextmanager
def vendor_calls(**settings):
    """Yields a counter, which afterwards holds the block's calls to the vendor's operators."""
    before, made = Counter(npu.calls), Counter()
    with variables(**settings):
        yield made
    made.update(npu.calls - before)


def reasons():
    return " ".join(f"{f['subject']}: {f['reason']}" for f in vl.explain().to_dict()["fallbacks"])


def train_pair(hidden=256, steps=1, length=4, **options):
    """Column and row, sequence parallel, on [s, b, h] under auto_cast, against dense."""
    x, grad = draw(length, 2, hidden), draw(length, 2, hidden, seed=1)
    up, down = draw(hidden, 512) / 16, draw(512, hidden) / 16
    column = vl.ColumnSequenceParallelLinear(hidden, 512, gather_output=False, **options)
    row = vl.RowSequenceParallelLinear(512, hidden, None, False, True, **options)
    fill(column.weight, up)
    fill(row.weight, down)
    for _ in range(steps):
        given = tensor(share(x, 0))
        with paddle.amp.auto_cast(dtype="float16"):
            out = row(column(given))
        out.backward(tensor(share(grad, 0), dtype="float16"))
    close(out.astype("float32"), share(x @ up @ down, 0), 3e-3)
    close(given.grad, share(grad @ down.T @ up.T, 0), 3e-3)
    dup = x.reshape(-1, hidden).T @ (grad @ down.T).reshape(-1, 512)
    close(whole(column.weight, column.weight.grad), steps * dup, 3e-3)
    return column, row


def test_mc2_runs_forward_and_backward_and_fetches_its_name_once():
    with vendor_calls(**MC2) as made:
        column, row = train_pair(steps=2)
        assert (type(column), type(row)) == (MC2ColumnSeqParallelLinear, MC2RowSeqParallelLinear)
        assert not reasons()
    assert made == {"fused_allgather_mm": 4, "fused_mm_reduce_scatter": 4, "get_comm_name": 1}


def test_with_the_flag_off_explain_says_how_to_turn_it_on():
    with vendor_calls(FLAGS_NPU_MC2="") as made:
        train_pair()
        assert "Set FLAGS_NPU_MC2=1" in str(vl.explain())
        assert "emulated" in str(vl.explain())
        with pytest.raises(BackendError, match="MC2 is off"):
            MC2RowSeqParallelLinear(4, 4)
    assert not made


def test_the_recompute_flag_gathers_again_in_backward():
    for flag, gathers in (("0", 0), ("1", 1)):
        with variables(**MC2, FLAGS_NPU_MC2_Recompute=flag):
            comm = ParallelGroup().comm
            with mock.patch.object(comm, "all_gather", wraps=comm.all_gather) as gather:
                train_pair()
            assert gather.call_count == gathers


def test_the_inner_dimension_is_judged_in_each_direction():
    with vendor_calls(**MC2) as made:
        train_pair(hidden=128)
        assert "all_gather_matmul: the inner dimension is 128" in reasons()
    assert (made["fused_allgather_mm"], made["fused_mm_reduce_scatter"]) == (0, 2)


def test_an_unknown_chip_gets_none_of_the_vendors_operators(monkeypatch):
    monkeypatch.setattr(limits, "_soc_name", lambda: "Ascend310P3")
    with vendor_calls(FLAGS_NPU_MC2="1") as made:
        with paddle.amp.auto_cast():
            vl.RowParallelLinear(512, 8)(paddle.ones([2, 512]))
        x = paddle.ones([1, 2, 1, 128], "float16")
        vl.ops.rms_norm(vl.ops.attention(x, x, x), x[0, 0, 0])
        assert "attention: CANN names no chip that we know" in reasons()
        assert "VENDOR_LAYERS_NPU_CHIP" in str(vl.explain())
    assert not made


def test_only_the_first_group_gets_the_one_communicator():
    with vendor_calls(**MC2) as made:
        train_pair()
        train_pair(mp_group=paddle.distributed.new_group([0, 1]))
        assert "share one communicator" in reasons()
    assert made["fused_allgather_mm"] == 2


@pytest.mark.parametrize("differing", ["name", "address"])
def test_mc2_declines_a_group_on_several_hosts(differing):
    rank = mpu.get_tensor_model_parallel_rank()
    address = {"PADDLE_CURRENT_ENDPOINT": f"127.0.0.{rank + 1}:1"} if differing == "address" else {}
    name = f"host{rank}" if differing == "name" else "host"
    with mock.patch("socket.gethostname", lambda: name), vendor_calls(**MC2, **address) as made:
        train_pair()
        assert "spans several hosts" in reasons()
    assert not made


def test_a_fallback_names_its_layer_in_forward_and_in_backward():
    model = paddle.nn.Sequential(
        ("up", vl.ColumnSequenceParallelLinear(128, 512, gather_output=False)),
        ("down", vl.RowSequenceParallelLinear(512, 128, input_is_parallel=True)),
    )
    with variables(**MC2):
        for layer in model:
            layer._peers = ParallelGroup()
        with paddle.amp.auto_cast():
            out = model(mpu.scatter_to_sequence_parallel_region(tensor(draw(4, 128))))
        out.sum().backward()
        (entry,) = vl.explain().to_dict()["fallbacks"]
        assert "in down (RowSequenceParallelLinear" in str(vl.explain())
    assert [name.partition(" ")[0] for name in entry["layers"]] == ["up", "down"]


def test_a_failed_collective_is_not_retried():
    broken = mock.patch.object(npu, "fused_allgather_mm", side_effect=RuntimeError("link down"))
    with broken, variables(**MC2), pytest.raises(RuntimeError, match="link down"):
        train_pair()


def test_a_missing_operator_or_package_falls_back_with_its_reason():
    with mock.patch.object(npu, "rms_norm_npu", None), variables(**MC2):
        x, weight = draw(4, 2, 8), draw(8)
        close(ops.rms_norm(tensor(x), tensor(weight)), reference.rms_norm(x, weight, 1e-6)[0])
        assert "has no rms_norm_npu" in reasons()
    with mock.patch.dict(sys.modules, {"paddle_custom_device.npu": None}), variables(**MC2):
        assert type(train_pair()[0]) is not MC2ColumnSeqParallelLinear
        assert "importing paddle_custom_device.npu raised" in reasons()


def test_backward_inside_auto_cast_keeps_the_precision_of_forward():
    layer, x, grad = vl.ColumnParallelLinear(8, 8), draw(5, 8), draw(5, 8, seed=1)
    out = layer(tensor(x))
    with paddle.amp.auto_cast():
        out.backward(tensor(grad))
    close(whole(layer.weight, layer.weight.grad), x.T @ grad)


def test_the_choice_follows_paddles_place():
    place = paddle.get_device()
    assert (vl.get_env_device(), vl.explain().backend) == ("npu", "npu")
    paddle.set_device("cpu")
    assert (vl.get_env_device(), vl.explain().backend) == ("cpu", "cpu")
    with variables(VENDOR_LAYERS_DEVICE="NPU"):
        assert vl.Linear(2, 2).weight.place.is_custom_place()
    assert paddle.get_device() == place


def test_an_even_sequence_never_makes_the_host_wait():
    column, row = train_pair()
    x = tensor(draw(8, 2, 256))
    with contextlib.ExitStack() as stack:
        reads = [(paddle.Tensor, name) for name in ("numpy", "item", "tolist", "cpu")]
        for owner, name in [*reads, (mailboxes, "exchange")]:
            stack.enter_context(mock.patch.object(owner, name, side_effect=AssertionError(name)))
        row(column(mpu.scatter_to_sequence_parallel_region(x))).sum().backward()
    assert x.grad.shape == [8, 2, 256]


def test_backward_overlaps_its_collective_with_the_weight_gradient():
    layer, comm, events = (
        vl.ColumnParallelLinear(8, 8, gather_output=False),
        ParallelGroup().comm,
        [],
    )
    out, start, matmul = layer(tensor(draw(2, 8))), comm.start_all_reduce, paddle._C_ops.matmul

    def start_and_note(x):
        events.append("start")
        wait = start(x)
        return lambda: (events.append("wait"), wait())[1]

    noted = mock.patch(
        "vendor_layers.paddle_internals.operators.matmul",
        lambda *a: (events.append("matmul"), matmul(*a))[1],
    )
    with mock.patch.object(comm, "start_all_reduce", start_and_note), noted:
        out.sum().backward()
    assert events == ["matmul", "start", "matmul", "wait"]


def test_the_mp_configs_flags_are_honoured_or_on_record():
    configs = fleet.fleet._user_defined_strategy.hybrid_configs["mp_configs"]
    flags = ("mp_async_allreduce", "mp_fused_linear_param_grad_add", "recompute_allgather")
    for flag in flags:
        setattr(configs, flag, True)
    try:
        with variables():
            column, _ = train_pair(steps=2)
            assert all(getattr(column, flag) for flag in flags)
            layer, x = vl.ColumnParallelLinear(8, 8), draw(2, 8)
            for _ in range(2):
                layer(tensor(x)).sum().backward()
            close(whole(layer.weight, layer.weight.grad), 2 * x.T @ x**0)
            assert vl.explain().to_dict()["operations"]["accumulate_weight_gradient"]["calls"]
    finally:
        for flag in flags:
            setattr(configs, flag, False)


@pytest.mark.parametrize("is_cut_by_hand", [False, True])
def test_shares_may_change_on_some_ranks_only_with_no_wait_for_the_device(is_cut_by_hand):
    column = vl.ColumnSequenceParallelLinear(4, 4, gather_output=False)
    for length in (8, 8, 7, 8, 9, 8):
        x = draw(length, 4)
        mine = tensor(share(x, 0)) if is_cut_by_hand else tensor(x)
        with mock.patch.object(paddle.Tensor, "numpy", side_effect=AssertionError):
            out = column(mine if is_cut_by_hand else mpu.scatter_to_sequence_parallel_region(mine))
            out.sum().backward()
        close(out, x @ column.weight.numpy())
