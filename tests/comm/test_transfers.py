"""Send, receive and all-to-all; threads; a backend's own transport; and what listens."""

import random
import threading
import time
from unittest import mock

import numpy as np
import paddle
import psutil
import pytest
from support import degree, rank, variables

import vendor_layers as vl
from vendor_layers import mpu, toolkit
from vendor_layers.comm import Communicator, mailboxes
from vendor_layers.errors import CollectiveError, UsageError
from vendor_layers.mesh.parallel_group import ParallelGroup

pytestmark = [pytest.mark.ranks(2, 3), pytest.mark.ranks(3, emulate="npu")]


@pytest.fixture(params=["own", "native"])
def comm(request):
    """On a new group, which a test may leave out of step."""
    if request.param == "native" and vl.get_env_device() != "cpu":
        pytest.skip("a device has only its own transport")
    with variables(VENDOR_LAYERS_BACKEND=request.param.replace("own", "auto")):
        yield ParallelGroup(paddle.distributed.new_group(list(range(degree())))).comm
    paddle.distributed.barrier()


def values(*shape, seed, dtype="float32"):
    return np.random.default_rng(seed).integers(0, 100, shape).astype(dtype)


def test_transfers_all_to_alls_and_collectives_in_any_order(comm):
    shared = random.Random(0)
    for turn in range(40):
        dtype = shared.choice(["float32", "float16", "int64", "uint8", "bool"])
        width = shared.choice([1, 1, 7, 7, 0, 300_001])
        if shared.random() < 0.5:
            source, destination = shared.sample(range(comm.size), 2)
            sent = values(*shared.choice([(), (3, width), (0, 2)]), seed=turn, dtype=dtype)
            if rank() == source:
                comm.send(paddle.to_tensor(sent), destination)
            elif rank() == destination:
                np.testing.assert_array_equal(comm.receive(sent.shape, dtype, source).numpy(), sent)
        else:
            least = shared.choice([0, 1])
            counts = np.array(
                [[shared.randint(least, 3) for _ in range(comm.size)] for _ in range(comm.size)]
            )
            rows = [
                values(sum(c), width, seed=[turn, r], dtype=dtype) for r, c in enumerate(counts)
            ]
            runs = [np.split(r, np.cumsum(c)[:-1]) for r, c in zip(rows, counts, strict=True)]
            stated = counts[:, rank()] if (turn + rank()) % 2 else None
            arguments = paddle.to_tensor(rows[rank()]), counts[rank()], stated
            found = comm.start_all_to_all(*arguments)() if turn % 3 else comm.all_to_all(*arguments)
            np.testing.assert_array_equal(found.numpy(), np.concatenate([r[rank()] for r in runs]))
        if shared.random() < 0.5:
            assert comm.all_reduce(paddle.ones([3])).tolist() == [comm.size] * 3


def start_any_transfers(comm, shared, turn):
    """Returns a function that waits for them, and checks what came."""
    sends, receives, wanted = [], [], []
    for index in range(shared.randint(1, 5)):
        source, destination = shared.sample(range(comm.size), 2)
        shape = shared.choice([(), (0, 2), (3, 7), (3, 7), (100_001,)])
        dtype = shared.choice(["float32", "float16", "int64", "bool"])
        sent = values(*shape, seed=[turn, index], dtype=dtype)
        if rank() == source:
            sends.append((paddle.to_tensor(sent), destination))
        elif rank() == destination:
            receives.append((shape, dtype, source))
            wanted.append(sent)
    wait = comm.start_transfers(sends, receives)

    def check():
        for found, sent in zip(wait(), wanted, strict=True):
            np.testing.assert_array_equal(found.numpy(), sent, strict=True)

    return check


def test_started_transfers_in_any_pattern_are_awaited_in_any_order(comm):
    shared, checks = random.Random(1), []
    for turn in range(25):
        checks.append(start_any_transfers(comm, shared, turn))
        if shared.random() < 0.3:
            assert comm.all_reduce(paddle.ones([3])).tolist() == [comm.size] * 3
        while checks and shared.random() < 0.4:
            checks.pop(shared.randrange(len(checks)))()
    for check in checks * 2:
        check()


def test_a_started_send_and_a_note_do_not_wait_for_their_receiver(comm):
    x = paddle.full([300_000], 7.0)
    comm.all_to_all(paddle.ones([comm.size]))  # which connects each pair
    waits = [comm.start_transfers([(x + n, 1)]) for n in range(3) if rank() == 0]
    for n in range(30 * (rank() == 0)):
        comm.post_note({"n": n}, 1)
    mailboxes.exchange(comm.group, "a test", None)
    if rank() == 1:
        assert [comm.read_note(0) for _ in range(30)] == [{"n": n} for n in range(30)]
        found = comm.start_transfers(receives=[(x.shape, x.dtype, 0)] * 3)()
        assert [float(part.mean()) for part in found] == pytest.approx([7, 8, 9], rel=1e-3)
    assert [wait() for wait in waits] == [[]] * len(waits)


@pytest.mark.ranks(2)
def test_more_started_sends_than_a_socket_holds_may_cross(comm):
    peer, count = 1 - rank(), 600 if comm.buffers_sends else 3
    sends = [(paddle.full([1], 2 * n + rank()), peer) for n in range(count)]
    found = comm.start_transfers(sends, [([1], "float32", peer)] * count)()
    assert paddle.concat(found).tolist() == [2 * n + peer for n in range(count)]


@pytest.mark.ranks(2)
def test_a_started_transfer_that_does_not_match_is_refused(comm):
    """In an empty tensor, so that no library is left waiting."""
    if rank():
        with pytest.raises(CollectiveError, match=r"(?s)rank 0: .*\[0, 2\].*rank 1: .*\[0, 3\]"):
            comm.start_transfers(receives=[([0, 3], "float32", 0)])()
    else:
        with pytest.raises(CollectiveError, match=r"Lost rank 1|different collective calls"):
            comm.start_transfers([(paddle.ones([0, 2]), 1)])()
            comm.read_note(1)


@pytest.mark.ranks(2)
def test_a_rank_that_skips_a_started_send_is_named_at_once_on_shared_memory():
    comm = ParallelGroup(paddle.distributed.new_group([0, 1])).comm
    with pytest.raises(CollectiveError, match="gone on to all_reduce" if rank() else "Lost rank 1"):
        comm.read_note(0) if rank() else comm.all_reduce(paddle.ones([1]))


def test_a_started_collective_may_be_dropped(comm):
    """The emulator would report memory that is used again while the library's stream has it."""
    for start in (comm.start_all_gather, comm.start_all_to_all, comm.start_reduce_scatter):
        start(paddle.ones([comm.size, 64]))
        for rows in (1, comm.size, comm.size**2):
            assert (paddle.full([rows, 64], 3.0).numpy() == 3).all()
    assert comm.all_reduce(paddle.ones([1])).item() == comm.size


def test_mismatches_raise_on_both_sides_and_leave_the_ranks_in_step(comm):
    x, peer = paddle.ones([comm.size, 2]), 1 - rank()
    if rank() < 2:
        for call, sides in [
            (lambda: comm.receive([4], "float32", 0) if rank() else comm.send(x, 1), r"2\].*\[4\]"),
            (
                lambda: comm.receive(x.shape, "int32", 0) if rank() else comm.send(x, 1),
                "float32.*int32",
            ),
            (lambda: comm.send(x, peer), "from rank 0 to rank 1.*from rank 1 to rank 0"),
        ]:
            with pytest.raises(CollectiveError, match=f"(?s){sides}"):
                call()
    with pytest.raises(CollectiveError, match=r"(?s)rank 1: all_to_all sending .* expecting \[2"):
        comm.all_to_all(x, None, [2] * comm.size if rank() == 1 else None)
    with pytest.raises(CollectiveError, match=r"(?s)float32 \[2\].*float32 \[1\]"):
        comm.all_to_all(x[:, :1] if rank() == 1 else x)
    assert comm.all_to_all(x * rank())[:, 0].tolist() == list(range(comm.size))


def test_bad_arguments_are_refused_before_anything_is_sent(comm):
    x = paddle.ones([comm.size])
    for call, message in [
        (lambda: comm.send(x, rank()), "this rank itself"),
        (lambda: comm.receive([1], "float32", comm.size), "not a rank"),
        (lambda: comm.receive([-1], "float32", (rank() + 1) % comm.size), "whole number"),
        (lambda: comm.start_transfers([(x, (rank() + 1) % comm.size), (x, rank())]), "itself"),
        (lambda: comm.post_note(1, comm.size), "not a rank"),
        (lambda: comm.all_to_all(x, [2] * comm.size), "add up"),
        (lambda: comm.all_to_all(x, [-1, 2 + (comm.size == 2), 2][: comm.size]), "count of rows"),
        (lambda: comm.all_to_all(x, None, [1]), "count of rows"),
    ]:
        with pytest.raises(UsageError, match=message):
            call()
    assert comm.all_reduce(x).tolist() == [comm.size] * comm.size


def in_threads(*functions):
    errors = []

    def run(function):
        try:
            function()
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=run, args=(f,), name=f.__name__) for f in functions]
    [thread.start() for thread in threads]
    [thread.join(60) for thread in threads]
    return errors


@pytest.mark.ranks(2, 3)
def test_two_threads_that_take_turns_in_different_orders_are_refused(comm):
    """No rank sees an overlap, and the shapes agree."""
    done = threading.Event()

    def take_turn(first):
        if not first:
            done.wait(30)
        time.sleep(0.1)
        try:
            comm.all_reduce(paddle.ones([2]))
        finally:
            done.set()

    def training():
        take_turn(rank() == 0)

    def logging():
        take_turn(rank() != 0)

    errors = in_threads(training, logging)
    assert len(errors) == 2 and all(isinstance(error, CollectiveError) for error in errors)
    assert comm.size > 2 or all("Two threads" in str(error) for error in errors)


def test_a_second_thread_during_a_call_fails_both(comm):
    def first():
        comm.all_reduce(paddle.ones([2]))

    def second():
        time.sleep(0.3)
        comm.all_reduce(paddle.ones([2]))

    time.sleep(1.5 * (rank() > 0))
    errors = in_threads(first, *[second] * (rank() == 0))
    assert rank() or ["Two threads" in str(error) for error in errors] == [True, True]


def test_one_thread_at_a_time_may_have_any_name_and_each_may_have_a_group(comm):
    def serve():
        for _ in range(20):
            assert comm.all_reduce(paddle.ones([1])).item() == comm.size

    def beside():
        for _ in range(20):
            assert (
                mpu.reduce_from_tensor_model_parallel_region(paddle.full([1], 2)).item()
                == 2 * comm.size
            )

    if rank():
        serve()
    else:
        assert in_threads(serve) == []
    assert in_threads(serve, beside) == []


class OwnTransport(Communicator):
    """Everything travels as JSON through the store, and Paddle's library is out of reach."""

    def __init__(self, group):
        super().__init__(group)
        self._paddles, self.carried = mock.NonCallableMock(["is_gloo"], is_gloo=False), []

    def everyones(self, name, value):
        self.carried.append(name)
        return toolkit.exchange(self.group, "a test", value)

    def run_all_reduce(self, call, x, op, overwrite):
        terms = self.everyones("all_reduce", x.tolist())
        return paddle.to_tensor(getattr(np, op)(terms, axis=0), x.dtype)

    def run_all_gather(self, call, x, sizes):
        return paddle.to_tensor(np.concatenate(self.everyones("all_gather", x.tolist())), x.dtype)

    def run_reduce_scatter(self, call, x, sizes):
        total = np.sum(self.everyones("reduce_scatter", x.tolist()), axis=0)
        return paddle.to_tensor(np.split(total, np.cumsum(sizes))[self.rank], x.dtype)

    def run_broadcast(self, call, x, source):
        return paddle.to_tensor(self.everyones("broadcast", x.tolist())[source], x.dtype)

    def run_share_integers(self, call, values):
        return self.everyones("integers", list(values))

    def run_transfer(self, call, x, source, destination):
        self.carried.append("transfer")
        mine, ends = x.tolist() if self.rank == source else None, [source, destination]
        sent = mailboxes.exchange_among(self.group, ends, "a test", mine, "a test")[0]
        x.copy_(paddle.to_tensor(sent, x.dtype), True)


@pytest.fixture
def own(monkeypatch):
    with variables():
        monkeypatch.setattr(ParallelGroup().dispatcher.backend, "communicator", OwnTransport)
        yield ParallelGroup().comm


@pytest.mark.parametrize("sequence", [False, True])
def test_an_own_transport_carries_backward(own, sequence):
    kind = vl.ColumnSequenceParallelLinear if sequence else vl.ColumnParallelLinear
    layer = kind(4, 6, paddle.nn.initializer.Constant(1.0), gather_output=False)
    x = paddle.to_tensor(np.ones([2, 4], "float32"), stop_gradient=False)
    out = layer(x)
    own.carried.clear()
    out.sum().backward()
    assert ("reduce_scatter" if sequence else "all_reduce") in own.carried
    assert (x.grad.numpy() == 6).all()


def test_an_own_transport_carries_started_sums_integers_and_all_to_all(own):
    ranks, mine = list(range(own.size)), paddle.full([own.size], rank())
    assert own.start_all_reduce(mine.clone())().tolist() == [sum(ranks)] * own.size
    assert own.start_reduce_scatter(mine)().tolist() == [sum(ranks)]
    assert own.gather_integers(rank()) == tuple(ranks)
    assert own.all_to_all(mine).tolist() == ranks
    assert own.start_all_to_all(mine)().tolist() == ranks
    assert own.start_all_gather(mine[:1])().tolist() == ranks
    assert set(own.carried) == {
        "all_reduce",
        "reduce_scatter",
        "integers",
        "transfer",
        "all_gather",
    }


def test_an_own_transport_carries_started_transfers(own):
    ahead, behind = (rank() + 1) % own.size, (rank() - 1) % own.size
    wait = own.start_transfers([(paddle.full([1], rank()), ahead)], [([1], "float32", behind)])
    assert own.carried == ["transfer"] * 2 and wait()[0].item() == behind


def test_overriding_a_public_call_is_refused():
    kind = type("Old", (Communicator,), {"all_reduce": lambda self, x: x})
    with pytest.raises(UsageError, match=r"Old overrides all_reduce.*Override run_all_reduce"):
        kind(ParallelGroup().group)


def test_the_rank_and_its_launcher_listen_on_loopback_only(comm):
    comm.all_to_all(paddle.ones([comm.size]))  # on gloo, with a store for each pair
    me = psutil.Process()
    listening = [
        found.laddr.ip
        for process in [me, *me.parents()[:2]]
        for found in process.net_connections("inet")
        if found.status == psutil.CONN_LISTEN
    ]
    assert set(listening) == {"127.0.0.1"}
