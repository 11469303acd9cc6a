"""Keeps the sockets of a job on one host off the network.

Paddle's TCP store listens on 0.0.0.0, whichever host it is given, and has no option for that. So
its library's calls of `bind` are redirected, and a store is never open to the network at all.
"""

from __future__ import annotations

import ctypes
import functools
import ipaddress
import mmap
import os
import socket
import sys
import warnings

import numpy as np
import psutil

from vendor_layers.core import settings

ADDRESS = "127.0.0.1"
_INTERFACE = "lo" if sys.platform == "linux" else "lo0"
_STORES_LIBRARY = "libphi_core.so"
_Bind = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_uint, use_errno=True)
_IPV4 = socket.AF_INET.to_bytes(2, sys.byteorder)
# From the ELF-64 format.
_DT_PLTRELSZ, _DT_STRTAB, _DT_SYMTAB, _DT_JMPREL = 2, 5, 6, 23
_RELOCATION = np.dtype([("slot", "<u8"), ("kind", "<u4"), ("symbol", "<u4"), ("addend", "<i8")])
_SYMBOL_BYTES = 24


class _LinkMap(ctypes.Structure):
    """What glibc's handle of a library points to."""

    _fields_ = (
        ("base", ctypes.c_size_t),
        ("name", ctypes.c_char_p),
        ("dynamic", ctypes.POINTER(ctypes.c_size_t * 2)),
    )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _endpoints(variable: str) -> list[str]:
    return [part.strip() for part in (settings.text(variable) or "").split(",") if part.strip()]


def _world_size() -> int:
    return int(settings.text("PADDLE_TRAINERS_NUM") or 1)


def is_one_host() -> bool:
    """Whether the launcher's variables show that every rank is on this host."""
    ranks = _endpoints("PADDLE_TRAINER_ENDPOINTS")
    named = [*ranks, *_endpoints("PADDLE_MASTER"), *_endpoints("PADDLE_CURRENT_ENDPOINT")]
    hosts = {endpoint.rpartition(":")[0] for endpoint in named}
    if _world_size() == 1 or all(map(_is_loopback, hosts)):
        return True
    return len(hosts) == 1 and len(ranks) == _world_size()


@functools.cache
def confine() -> bool:
    """From now on listen on loopback only, if the job is on one host. Returns whether it is.

    Every rank must call this at the same stage, since it moves the address of the job's store.
    """
    if not is_one_host():
        return False
    os.environ["GLOO_SOCKET_IFNAME"] = _INTERFACE
    os.environ.setdefault("NCCL_SOCKET_IFNAME", _INTERFACE)
    master = _endpoints("PADDLE_MASTER") or _endpoints("PADDLE_TRAINER_ENDPOINTS")
    try:
        _redirect(_STORES_LIBRARY, b"bind", ctypes.cast(_bind_to_loopback, ctypes.c_void_p))
        if master and _world_size() > 1:
            port = int(master[0].rpartition(":")[2])
            os.environ["PADDLE_MASTER"] = f"{ADDRESS}:{port}"
            _restrict_listener(port)
    except OSError as error:
        warnings.warn(
            f"vendor_layers: Paddle's TCP store listens on every interface, and cannot be kept to "
            f"loopback here: {error}. Use `vendor-layers run` on Linux, or a firewall.",
            stacklevel=2,
        )
    return True


@_Bind
def _bind_to_loopback(descriptor: int, address: int, length: int) -> int:
    given = ctypes.string_at(address, length)  # sockaddr_in: the family, the port, the host
    if given[:2] == _IPV4 and given[4:8] == socket.inet_aton("0.0.0.0"):
        given = given[:4] + socket.inet_aton(ADDRESS) + given[8:]
    return ctypes.CDLL(None, use_errno=True).bind(descriptor, given, length)


def _redirect(library: str, function: bytes, replacement: ctypes.c_void_p) -> None:
    """Rewrite the slot through which a loaded library calls a function of another."""
    if sys.platform != "linux":
        raise OSError("this is not Linux")
    loaded = _LinkMap.from_address(ctypes.CDLL(library, os.RTLD_NOLOAD)._handle)
    dynamic: dict[int, int] = {}
    for tag, value in loaded.dynamic:
        if not tag:
            break
        dynamic[tag] = value
    table = ctypes.string_at(dynamic[_DT_JMPREL], dynamic[_DT_PLTRELSZ])
    relocations = np.frombuffer(table, _RELOCATION)
    for offset, symbol in relocations[["slot", "symbol"]].tolist():
        name = ctypes.c_uint32.from_address(dynamic[_DT_SYMTAB] + symbol * _SYMBOL_BYTES).value
        if ctypes.string_at(dynamic[_DT_STRTAB] + name) == function:
            slot = loaded.base + offset
            page, access = slot - slot % mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE
            if ctypes.CDLL(None).mprotect(ctypes.c_void_p(page), mmap.PAGESIZE, access) == 0:
                ctypes.c_void_p.from_address(slot).value = replacement.value
                return
    raise OSError(f"{library} has no call of {function.decode()} that can be redirected")


def _restrict_listener(port: int) -> None:
    """For a store that the script started before it used this package. Connections stay open."""
    for found in psutil.Process().net_connections("tcp4"):
        if found.status == psutil.CONN_LISTEN and found.laddr == ("0.0.0.0", port):
            with socket.fromfd(found.fd, found.family, found.type) as listener:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, _INTERFACE.encode())
