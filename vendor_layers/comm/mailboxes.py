"""Small messages from host to host, which never wait for a device.

Each rank hosts a store, and the others post to it. So a message outlives its sender, and a
refused connection means that a rank has gone.
"""

from __future__ import annotations

import functools
import json
import time
from collections import Counter
from collections.abc import Sequence

from vendor_layers.comm import calls
from vendor_layers.core import settings
from vendor_layers.errors import CollectiveError
from vendor_layers.paddle_internals import stores
from vendor_layers.paddle_internals.groups import FIRST_PAIR_ID, Group, Library

_LONGEST_PAUSE = 0.005
# These last as long as the process, like Paddle's groups. Keys are channels or groups, and ranks.
_rounds: Counter[tuple[str, int]] = Counter()
_pairs: dict[tuple[int, int], Library] = {}
_pair_ids = [FIRST_PAIR_ID]
_peers: dict[int, stores.Store] = {}


@functools.cache
def open_own(rank: int) -> stores.Store:
    own, shared = stores.host_store(), stores.global_store()
    shared.set(f"vendor_layers/mailbox/{rank}", own.address)
    shared.add(f"vendor_layers/mailbox/{rank}/ready", 1)
    return own


def _peer(rank: int) -> stores.Store | None:
    if rank not in _peers:
        shared, key = stores.global_store(), f"vendor_layers/mailbox/{rank}"
        try:
            address = shared.get(key) if shared.add(f"{key}/ready", 0) else None
        except stores.STORE_ERRORS as error:
            raise calls.rank_died([0], f"the first message to rank {rank}") from error
        if address is None:
            return None
        _peers[rank] = stores.join_store(address)
    return _peers[rank]


def _exchange(group: Group, members: Sequence[int], message: str, doing: str) -> list[str]:
    """The message of each of `members`, which are ranks within the group and include this one."""
    ranks = [group.ranks[member] for member in members]
    return exchange(str(group.id), group.ranks[group.rank], ranks, message, doing)


def exchange(channel: str, me: int, ranks: Sequence[int], message: str, doing: str) -> list[str]:
    """The message of each of `ranks`. One thread at a time may use a channel."""
    own, heard = open_own(me), {me: message}
    unposted = set(ranks) - {me}
    _rounds.update((channel, rank) for rank in unposted)
    seconds, pause, start = settings.timeout(), 0.0, time.monotonic()
    while True:
        gone = []
        for rank in [rank for rank in ranks if rank in unposted or rank not in heard]:
            # Two slots in turn: a rank is never more than one message ahead.
            turn = _rounds[channel, rank]
            try:
                if (peer := _peer(rank)) is not None:
                    if rank in unposted:
                        peer.set(f"{channel}/{me}/{turn % 2}", message)
                    peer.add(f"{channel}/{me}", rank in unposted)
                    unposted.discard(rank)
            except CollectiveError:
                raise
            except stores.STORE_ERRORS:
                gone.append(rank)
                unposted.discard(rank)
            if rank not in heard and own.add(f"{channel}/{rank}", 0) >= turn:
                heard[rank] = own.get(f"{channel}/{rank}/{turn % 2}")
        silent = [rank for rank in ranks if rank not in heard]
        if not silent and not unposted:
            return [heard[rank] for rank in ranks]
        if lost := [rank for rank in gone if rank in silent]:
            raise calls.rank_died(lost, doing)
        if time.monotonic() - start > seconds:
            raise calls.rank_stalled(silent, doing, seconds)
        time.sleep(pause)
        pause = min(2 * pause + 1e-5, _LONGEST_PAUSE)


def meet(
    group: Group, members: Sequence[int], call: bytes, values: Sequence[int]
) -> Sequence[Sequence[int]]:
    """Raise unless all of `members` make this call, and return each one's `values`."""
    shared: list[Sequence[int]] = []

    def compare(mine: bytes) -> list[bytes]:
        heard = _exchange(group, members, json.dumps([mine.hex(), values]), calls.readable(call))
        theirs, shared[:] = zip(*map(json.loads, heard), strict=True)
        return list(map(bytes.fromhex, theirs))

    calls.agree([group.ranks[member] for member in members], call, compare)
    return shared


def gloo_pair(group: Group, peer: int) -> Library:
    """A gloo group of this rank and `peer`, the lower first. The two call this together."""
    if (group.id, peer) not in _pairs:
        own = stores.host_store() if group.rank < peer else None
        offer = json.dumps([own and own.address, max(_pair_ids) + 1])
        offers = _exchange(group, sorted([group.rank, peer]), offer, "the set-up of a transfer")
        (address, first_id), (_, second_id) = map(json.loads, offers)
        _pair_ids.append(max(first_id, second_id))  # equal on both, and new to each
        store = own or stores.join_store(address)
        _pairs[group.id, peer] = Library.gloo_pair(store, int(own is None), _pair_ids[-1])
    return _pairs[group.id, peer]
