"""What a rank's device and backend lack, as far as that is known before any case runs."""

from __future__ import annotations

from collections.abc import Iterator

from vendor_layers.backend import OPERATIONS, Refusal, Unsupported
from vendor_layers.core import settings
from vendor_layers.layers import PORTABLE
from vendor_layers.paddle_internals.devices import present_devices
from vendor_layers.paddle_internals.installation import plugin_libraries
from vendor_layers.resolver import resolve
from vendor_layers.testing.kit.causes import NOT_LOADED, Cause


def claims() -> list[str]:
    """The operations and layers for which the backend has code of its own."""
    dispatcher = resolve()
    operations = [name for name in OPERATIONS if isinstance(dispatcher.implementations[name], str)]
    chosen = {name: dispatcher.backend.layer(name, ours) for name, ours in PORTABLE.items()}
    own = [
        name for name, cls in chosen.items() if isinstance(cls, type) and cls is not PORTABLE[name]
    ]
    return operations + own


def load_failures() -> list[Cause]:
    """Each would have the kit pass on other code than the vendor's."""
    names: dict[Refusal, list[str]] = {}
    for name, refusal in _refusals():
        if isinstance(refusal, Refusal) and not isinstance(refusal, Unsupported):
            names.setdefault(refusal, []).append(name)
    return [
        Cause(NOT_LOADED, ", ".join(alike), "", f"{refusal.reason}. {refusal.remedy}".strip())
        for refusal, alike in names.items()
    ]


def _refusals() -> Iterator[tuple[str, object]]:
    dispatcher = resolve()
    root = settings.text("CUSTOM_DEVICE_ROOT")
    wants_a_device = root and settings.device() is None and settings.backend() != "cpu"
    if wants_a_device and present_devices().keys() == {"cpu"}:
        found = ", ".join(path.name for path in plugin_libraries()) or "no library"
        reason = f"{root} has {found}, but Paddle found no device there, and so the CPU ran"
        remedy = "Check the driver and CUSTOM_DEVICE_ROOT, or set VENDOR_LAYERS_DEVICE=cpu."
        yield "The plug-in", Refusal(reason, remedy)
    for subject, refusal in dispatcher.fallbacks.counts:
        if subject.startswith("backend "):  # it outranks the one that is used
            yield f"The {subject}", refusal
    for name in OPERATIONS:
        yield name, dispatcher.implementations[name]
    for name, ours in PORTABLE.items():
        yield name, dispatcher.backend.layer(name, ours)
