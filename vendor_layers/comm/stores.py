"""Paddle's TCP stores: one for each gloo sub-group, and without their needless pauses.

Paddle's gloo groups all publish their addresses under the same keys of one store, so a new group
can read those of an earlier one. From three or four ranks on, that ends in "Connection refused".
"""

from __future__ import annotations

import functools
import math
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import paddle
import psutil
from paddle.base import core
from paddle.distributed import collective

from vendor_layers import settings
from vendor_layers.errors import CollectiveError

_LISTENER_SECONDS = 30  # after which Paddle's own retries and deadline take over
_stores: list[Any] = []  # a store serves for as long as it is referenced


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _send_promptly(address: str | None) -> None:
    """A store's client sends a request in pieces, and Nagle's algorithm then holds it for 40 ms."""
    port = (address or "").rpartition(":")[2]
    with suppress(OSError, psutil.Error):  # without this, set-up is only slower
        for connection in psutil.Process().net_connections("tcp"):
            if connection.raddr and str(connection.raddr.port) == port:
                with socket.fromfd(connection.fd, connection.family, socket.SOCK_STREAM) as client:
                    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


@functools.cache
def global_store() -> Any:
    store = core.create_or_get_global_tcp_store()
    _send_promptly(settings.text("PADDLE_MASTER"))
    return store


def _wait_for_listener(address: str) -> None:
    """Paddle's client sleeps for three seconds after a refused connection; this is quicker."""
    host, _, port = address.rpartition(":")
    deadline = time.monotonic() + _LISTENER_SECONDS
    while time.monotonic() < deadline:
        try:
            socket.create_connection((host, int(port)), _LISTENER_SECONDS).close()
            return
        except OSError:
            time.sleep(0.005)


def prompt_store_wrapper(get_store: Callable[[], Any]) -> Callable[[], Any]:
    """Wraps `paddle.base.core.create_or_get_global_tcp_store`."""

    @functools.cache
    def get_store_promptly() -> Any:
        master = settings.text("PADDLE_MASTER")
        if master and paddle.distributed.ParallelEnv().rank:
            _wait_for_listener(master)
        store = get_store()
        _send_promptly(master)
        return store

    return get_store_promptly


def _open_store(shared: Any, group_id: int, rank: int, size: int) -> Any:
    key = f"vendor_layers/{group_id}/store"
    seconds = settings.timeout()
    if rank == 0:
        host = paddle.distributed.ParallelEnv().current_endpoint.rpartition(":")[0]
        address = f"{host or '127.0.0.1'}:{_free_port()}"
        shared.set(key, address)
        shared.add(f"{key}/ready", 1)
    else:
        deadline = time.monotonic() + seconds
        while not shared.add(f"{key}/ready", 0):
            if time.monotonic() > deadline:
                raise CollectiveError(
                    f"Waited {seconds:g} s for the first rank of a new group. Every rank must "
                    "create the same groups, in the same order."
                )
            time.sleep(0.005)
        address = shared.get(key).decode()
        _wait_for_listener(address)
    host, _, port = address.rpartition(":")
    _stores.append(core.TCPStore(host, int(port), rank == 0, size, math.ceil(seconds)))
    _send_promptly(address)
    return _stores[-1]


def private_store_wrapper(create: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `paddle.distributed.collective._new_process_group_impl`."""
    if getattr(create, "uses_private_stores", False):
        return create

    @functools.wraps(create)
    def create_group(backend: str, store: Any, rank: int, size: int, *args: Any, **kw: Any) -> Any:
        if backend == "gloo" and kw.get("group_id"):
            store = _open_store(global_store(), kw["group_id"], rank, size)
        return create(backend, store, rank, size, *args, **kw)

    create_group.uses_private_stores = True  # type: ignore[attr-defined]
    return create_group


@contextmanager
def private_gloo_stores() -> Iterator[None]:
    original = collective._new_process_group_impl
    collective._new_process_group_impl = private_store_wrapper(original)
    try:
        yield
    finally:
        collective._new_process_group_impl = original
