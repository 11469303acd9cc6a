"""The groups of destroyed meshes, which later meshes use again.

Paddle never frees a group's sockets and threads, even when nothing refers to it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from vendor_layers.comm import mailboxes
from vendor_layers.comm.base import failed_groups
from vendor_layers.paddle_internals import fleet
from vendor_layers.paddle_internals.groups import Group, skip_group_id

_unused: dict[int, Group] = {}


def keep(groups: Iterable[Group]) -> None:
    _unused.update({group.id: group for group in groups if group.process_group is not None})
    if _unused:
        fleet.make_groups_with(new_group)


def new_group(make: Callable[[list[int]], Group], ranks: Sequence[int]) -> Group:
    """An unused group of these ranks if it works on all of them, or else `make(ranks)`."""
    for group in [_unused[key] for key in sorted(_unused) if _unused[key].ranks == sorted(ranks)]:
        del _unused[group.id]
        if not any(mailboxes.exchange(group, "the reuse of a group", group in failed_groups)):
            skip_group_id()
            return group
    return make(list(ranks))
