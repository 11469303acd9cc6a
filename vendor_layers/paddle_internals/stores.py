"""Paddle's TCP stores, without their needless pauses, and on loopback in a job on one host."""

from __future__ import annotations

import atexit
import ctypes
import functools
import math
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import paddle
import psutil
from paddle.base import core, libpaddle

from vendor_layers.core import settings
from vendor_layers.errors import CollectiveError
from vendor_layers.paddle_internals import loopback

_LISTENER_SECONDS = 30  # after which Paddle's own retries and deadline take over
# What Paddle's store raises, by version and by call, once its host has gone.
STORE_ERRORS = (OSError, RuntimeError, ValueError)
# Those that a script may handle, and then carry on.
_HANDLED_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)
_group_stores: list[Store] = []  # a store serves for as long as it is referenced


class Store:
    """Text and counters by key. Threads take turns on its one connection."""

    def __init__(self, native: Any, address: str | None) -> None:
        self.native, self.address = native, address or ""
        self._lock = threading.Lock()
        _send_promptly(address)

    def set(self, key: str, text: str) -> None:
        self._ask(self.native.set, key, text)

    def get(self, key: str) -> str:
        """It blocks until the key is set."""
        return self._ask(self.native.get, key).decode()

    def add(self, key: str, amount: int) -> int:
        """The new count. Adding zero is the only read that does not block."""
        return self._ask(self.native.add, key, amount)

    def _ask(self, request: Callable[..., Any], *arguments: Any) -> Any:
        """Paddle takes a read that a signal interrupts for a lost connection, so those wait."""
        with self._lock:
            blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED_SIGNALS)
            try:
                return request(*arguments)
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((loopback.ADDRESS, 0))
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
def global_store() -> Store:
    """The job's store. It ends with rank 0."""
    loopback.confine()
    return Store(core.create_or_get_global_tcp_store(), settings.text("PADDLE_MASTER"))


def least_logged_level() -> ctypes.c_int:
    """glog's `minloglevel`, for which Paddle has no setter."""
    return ctypes.c_int.in_dll(ctypes.CDLL(libpaddle.__file__), "_ZN3fLI17FLAGS_minloglevelE")


@atexit.register
def _end_verbose_logging() -> None:
    """A store's thread can outlive glog at exit, and a line that it logs then crashes the rank."""
    with suppress(ValueError):  # a build that does not export the flag
        level = least_logged_level()
        level.value = max(level.value, 1)


def host_store() -> Store:
    own = paddle.distributed.ParallelEnv().current_endpoint.rpartition(":")[0]
    host = loopback.ADDRESS if loopback.confine() or not own else own
    port, seconds = _free_port(), math.ceil(settings.timeout())
    return Store(core.TCPStore(host, port, True, 0, seconds), f"{host}:{port}")


def join_store(address: str) -> Store:
    """Raises OSError if its host has gone, where Paddle would try until the deadline."""
    host, _, port = address.rpartition(":")
    socket.create_connection((host, int(port)), _LISTENER_SECONDS).close()
    return Store(core.TCPStore(host, int(port), False, 0, math.ceil(settings.timeout())), address)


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
    loopback.confine()  # now, since Paddle's C++ can start the store without this function

    @functools.cache
    def get_store_promptly() -> Any:
        master = settings.text("PADDLE_MASTER")
        if master and paddle.distributed.ParallelEnv().rank:
            _wait_for_listener(master)
        store = get_store()
        _send_promptly(master)
        return store

    return get_store_promptly


def _group_store(group_id: int, is_host: bool) -> Store:
    shared, key, seconds = global_store(), f"vendor_layers/{group_id}/store", settings.timeout()
    if is_host:
        store = host_store()
        shared.set(key, store.address)
        shared.add(f"{key}/ready", 1)
        return store
    deadline = time.monotonic() + seconds
    while not shared.add(f"{key}/ready", 0):
        if time.monotonic() > deadline:
            raise CollectiveError(
                f"Waited {seconds:g} s for the first rank of a new group. Every rank must "
                "create the same groups, in the same order."
            )
        time.sleep(0.005)
    return join_store(shared.get(key))


def gloo_store_wrapper(create: Callable[..., Any]) -> Callable[..., Any]:
    """Gives each new gloo group a store of its own, on loopback if it can be.

    Paddle's all publish their addresses under the same keys of one store, so a new group can read
    those of an earlier one. From three or four ranks on, that ends in "Connection refused".
    """

    @functools.wraps(create)
    def create_group(backend: str, store: Any, rank: int, size: int, *args: Any, **kw: Any) -> Any:
        if backend == "gloo" and kw.get("group_id"):
            _group_stores.append(_group_store(kw["group_id"], rank == 0))
            store = _group_stores[-1].native
        return create(backend, store, rank, size, *args, **kw)

    return create_group
