"""Stand-ins for a vendor's classes where the vendor's package or device is absent."""

from __future__ import annotations

from typing import Any

from vendor_layers.backend import Refusal
from vendor_layers.errors import BackendError


def unavailable(name: str, refusal: Refusal) -> BackendError:
    """The error to raise when the vendor's class `name` cannot be built."""
    return BackendError(
        f"{name} cannot be built: {refusal.reason}. {refusal.remedy} "
        "The layers in `vendor_layers` itself work on every device."
    )


def dummy(name: str, module: str, base: type, refusal: Refusal) -> type:
    """A class that serves in `isinstance` and as a base class, and says why it cannot be built."""

    def refuse(self: object, *args: Any, **kwargs: Any) -> None:
        raise unavailable(name, refusal)

    members = {"__init__": refuse, "__module__": module, "__doc__": f"Absent: {refusal.reason}."}
    return type(name, (base,), members)
