"""The groups of destroyed meshes, which later meshes use again.

Paddle never frees a group's sockets and threads, even when nothing refers to it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from vendor_layers.comm import rendezvous
from vendor_layers.comm.base import failed_groups
from vendor_layers.paddle_internals import fleet
from vendor_layers.paddle_internals.groups import Group, skip_group_id

_spares: dict[int, Group] = {}


def keep(groups: Iterable[Group]) -> None:
    _spares.update({group.id: group for group in groups if group.process_group is not None})
    if _spares:
        fleet.make_groups_with(new_group)


def new_group(make: Callable[[list[int]], Group], ranks: Sequence[int]) -> Group:
    """A spare of these ranks if all of them have it in working order, or else `make(ranks)`."""
    for group in [_spares[key] for key in sorted(_spares) if _spares[key].ranks == sorted(ranks)]:
        del _spares[group.id]
        if not any(rendezvous.exchange(group, "the reuse of a group", group in failed_groups)):
            skip_group_id()
            return group
    return make(list(ranks))
