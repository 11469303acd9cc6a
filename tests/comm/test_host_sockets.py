"""The hosts of an accelerator's ranks tell each other integers: by socket, or else by mailbox."""

from unittest import mock

import paddle
import pytest
from support import close, draw, fill, rank, tensor, variables

import vendor_layers as vl
from vendor_layers.comm import calls, host_sockets, mailboxes
from vendor_layers.errors import CollectiveError
from vendor_layers.mesh.parallel_group import ParallelGroup

pytestmark = [pytest.mark.ranks(2, emulate="npu"), pytest.mark.parametrize("hosts", [1, 2])]


@pytest.fixture
def by_mailbox(hosts):
    host = f"host {rank() % hosts}"
    with (
        variables(),
        mock.patch.object(host_sockets, "_host", lambda: host),
        mock.patch.object(mailboxes, "meet", wraps=mailboxes.meet) as meet,
    ):
        yield meet


def test_lengths_may_change_on_one_rank_only(by_mailbox, hosts):
    layer, weight = vl.ColumnSequenceParallelLinear(4, 6), draw(4, 6)
    fill(layer.weight, weight)
    for first, second in [(2, 2), (2, 2), (2, 1), (2, 3), (0, 3), (2, 2)]:
        x = draw(first + second, 4)
        close(layer(tensor(x[first:] if rank() else x[:first])), x @ weight)
    assert by_mailbox.call_count == 6 * (hosts > 1)


def test_any_number_of_integers_and_calls_that_differ(by_mailbox):
    comm, call = ParallelGroup().comm, calls.describe("a test", paddle.int64, (), ())
    for count in (0, 1, 32, 33):
        for step in (0, 1):
            wanted = [[-(2**62) + n + step * r for n in range(count)] for r in range(2)]
            assert list(map(list, comm.share_integers(call, wanted[rank()]))) == wanted
    with pytest.raises(CollectiveError, match=r"(?s)rank 0: all_gather of lengths.*rank 1: a test"):
        comm.share_integers(call, [1] * 40) if rank() else comm.gather_integers(1)
    assert comm.gather_integers(rank()) == (0, 1)
