"""The groups of destroyed meshes, which later meshes use again.

Paddle never frees a group's sockets and threads, even when nothing refers to it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import paddle

from vendor_layers.comm import mailboxes
from vendor_layers.comm.base import failed_groups
from vendor_layers.paddle_internals import fleet
from vendor_layers.paddle_internals.groups import Group, skip_group_id
from vendor_layers.patching.engine import install
from vendor_layers.patching.interception import intercepted
from vendor_layers.patching.wrappers import wrapping

_unused: dict[int, Group] = {}


def keep(groups: Iterable[Group]) -> None:
    _unused.update({group.id: group for group in groups if group.process_group is not None})
    if _unused:
        install("reused groups", lambda: wrapping({fleet.MAKE_GROUPS: _reusing_wrapper}))


def _reusing_wrapper(construct: Callable[..., None]) -> Callable[..., None]:
    def reuse(make: Callable[..., Group], ranks: Sequence[int], **options: Any) -> Group:
        return new_group(functools.partial(make, **options), ranks)

    @functools.wraps(construct)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        with intercepted(paddle.distributed, "new_group", reuse):
            construct(self, *args, **kwargs)

    return __init__


def new_group(make: Callable[[list[int]], Group], ranks: Sequence[int]) -> Group:
    """An unused group of these ranks if it works on all of them, or else `make(ranks)`."""
    for group in [_unused[key] for key in sorted(_unused) if _unused[key].ranks == sorted(ranks)]:
        del _unused[group.id]
        if not any(mailboxes.exchange(group, "the reuse of a group", group in failed_groups)):
            skip_group_id()
            return group
    return make(list(ranks))
