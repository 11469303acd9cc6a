"""A handled signal, such as a pre-emption's, must not pass for the death of a store's host."""

import signal
import threading

from vendor_layers.paddle_internals import stores


def test_stores_outlast_signals():
    host = stores.host_store()
    client, heard, done = stores.join_store(host.address), [], threading.Event()

    def pester(thread=threading.get_ident()):  # noqa: B008
        while not done.wait(0.0005):
            signal.pthread_kill(thread, signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, lambda *_: heard.append(1))
    (sender := threading.Thread(target=pester)).start()
    try:
        count = 0
        while len(heard) < 100:
            count += 1
            assert client.add("calls", 1) == count
    finally:
        done.set()
        sender.join()
        signal.signal(signal.SIGUSR1, previous)
