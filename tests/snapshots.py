"""Every attribute of some packages' modules and classes, to show that undo leaves no trace."""

import sys
from types import ModuleType

_GONE = object()


def _members(owner):
    # Not vars(), which would wake a lazy module.
    return owner.__dict__ if isinstance(owner, type) else object.__getattribute__(owner, "__dict__")


def take(*packages):
    owners = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in packages and issubclass(type(module), ModuleType):
            owners[id(module)] = name, module
            for key, value in list(_members(module).items()):
                if issubclass(type(value), type):
                    owners.setdefault(id(value), (f"{name}.{key}", value))
    return [(name, owner, dict(_members(owner))) for name, owner in owners.values()]


def changed(snapshot):
    """The functions, classes, modules and tables that are no longer the same object."""
    return [
        f"{name}.{key}"
        for name, owner, members in snapshot
        for key, value in members.items()
        if _members(owner).get(key, _GONE) is not value
        and (callable(value) or isinstance(value, ModuleType | dict | classmethod))
    ]
