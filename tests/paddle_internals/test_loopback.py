"""Paddle's store binds through a call that `loopback` can redirect."""

import psutil
import pytest

from vendor_layers.paddle_internals import loopback, stores


def test_loopback_is_all_that_a_store_listens_on():
    store = stores.host_store()
    port = int(store.address.rpartition(":")[2])
    sockets = psutil.Process().net_connections("tcp")
    listening = [found.laddr for found in sockets if found.status == psutil.CONN_LISTEN]
    assert [address.ip for address in listening if address.port == port] == ["127.0.0.1"]


def test_loopback_notices_a_build_without_the_call():
    with pytest.raises(OSError, match="no call of absent"):
        loopback._redirect("libphi_core.so", b"absent", None)
