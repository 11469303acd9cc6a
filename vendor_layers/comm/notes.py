"""Queues of JSON notes from one rank to another, in the ranks' mailboxes. Posting never waits.

A store cannot drop a key. So one key holds all the notes that its reader has not acknowledged.
"""

from __future__ import annotations

import functools
import json
from collections import deque
from typing import Any

from vendor_layers.comm import calls, mailboxes
from vendor_layers.core import settings
from vendor_layers.errors import CollectiveError
from vendor_layers.paddle_internals import stores

_UNACKNOWLEDGED = 8  # notes, after which it pays to ask how many have been read


class NoteQueue:
    """This rank's notes to `peer` on one topic, and those from it. `peer` is a global rank."""

    def __init__(self, topic: str, peer: int) -> None:
        self._mailbox, self._peer = mailboxes.mailbox(), peer
        self._mine, self._theirs = (f"{topic}/{rank}" for rank in (self._mailbox.rank, peer))
        self._posted = self._fetched = 0
        self._unacknowledged: deque[str] = deque()
        self._unread: deque[str] = deque()

    def post(self, note: Any, doing: str) -> None:
        """`doing` names the activity in errors."""
        text, kept = json.dumps(note), self._unacknowledged
        if len(kept) >= _UNACKNOWLEDGED:
            unread = self._posted - self._mailbox.store.add(f"{self._theirs}/fetched", 0)
            while len(kept) > unread:
                kept.popleft()
        kept.append(text)
        self._posted += 1
        notes, seconds = json.dumps([self._posted, *kept]), settings.timeout()
        for _ in mailboxes.polls(seconds):
            if self._tell(doing, notes=notes, posted=str(self._posted)):
                return
        raise calls.rank_stalled([self._peer], doing, seconds)

    def read(self, doing: str) -> Any:
        """The next note. It waits for one, until the deadline."""
        if not self._unread:
            self._wait(doing)
            posted, *notes = json.loads(self._mailbox.store.get(f"{self._theirs}/notes"))
            self._unread.extend(notes[self._fetched - posted :])
            self._fetched = posted
            self._acknowledge(doing)
        return json.loads(self._unread.popleft())

    def _wait(self, doing: str) -> None:
        seconds, probed, gone_since = settings.timeout(), 0.0, None
        for waited in mailboxes.polls(seconds):
            if self._mailbox.store.add(f"{self._theirs}/posted", 0) > self._fetched:
                return
            if gone_since is not None:
                if waited > gone_since + mailboxes.LAST_MESSAGE_SECONDS:
                    raise calls.rank_died([self._peer], doing)
            elif waited > probed + mailboxes.PROBE_SECONDS:
                probed, gone_since = waited, None if self._acknowledge(doing) else waited
        raise calls.rank_stalled([self._peer], doing, seconds)

    def _acknowledge(self, doing: str) -> bool:
        """False if the peer has gone. It is free to, once it has posted its last note."""
        try:
            self._tell(doing, fetched=str(self._fetched))
        except CollectiveError:
            return False
        return True

    def _tell(self, doing: str, **texts: str) -> bool:
        """False if the peer has no mailbox yet."""
        try:
            if (store := self._mailbox.peer(self._peer)) is None:
                return False
            for key, text in texts.items():
                store.set(f"{self._mine}/{key}", text)
        except CollectiveError:
            raise
        except stores.STORE_ERRORS as error:
            raise calls.rank_died([self._peer], doing) from error
        return True


@functools.cache
def note_queue(group_id: int, topic: str, peer: int) -> NoteQueue:
    """It lasts as its keys do, which is for as long as the process."""
    return NoteQueue(f"{group_id}/notes/{topic}", peer)
