"""Finds the backends, probes them, and picks one. Backends are known here only as strings."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from difflib import get_close_matches
from importlib.metadata import EntryPoint, entry_points

from vendor_layers.backend import OPERATIONS, Backend, Device, Refusal
from vendor_layers.core import settings
from vendor_layers.core.settings import ENTRY_POINT_GROUP
from vendor_layers.errors import BackendError, UsageError
from vendor_layers.resolver.fallbacks import Fallbacks

_LIKENESS = 0.75
_BUILT_IN = {
    "cpu": "vendor_layers.backends.cpu:CpuBackend",
    "gcu": "vendor_layers.backends.gcu:GcuBackend",
    "mlu": "vendor_layers.backends.mlu:MluBackend",
    "native": "vendor_layers.backends.native:NativeBackend",
    "npu": "vendor_layers.backends.npu:NpuBackend",
    "sdaa": "vendor_layers.backends.sdaa:SdaaBackend",
    "xpu": "vendor_layers.backends.xpu:XpuBackend",
}


@dataclass
class ProbeVerdict:
    """What became of one backend: "chosen", "usable", "unusable" or "broken"."""

    name: str
    status: str
    refusal: Refusal | None = None
    backend: Backend | None = None
    error: Exception | None = None
    meant_for_device: bool = True


def _entries() -> list[EntryPoint]:
    built_in = [EntryPoint(name, target, ENTRY_POINT_GROUP) for name, target in _BUILT_IN.items()]
    return built_in + sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda e: (e.name, e.value))


def _examine(entry: EntryPoint, device: Device, forced: bool) -> ProbeVerdict:
    name = entry.name.lower()
    try:
        backend = entry.load()()
        if not isinstance(backend, Backend):
            raise TypeError(f"{entry.value} is not a subclass of vendor_layers.Backend")
        backend.name = name
        elsewhere = None if forced else Backend.probe(backend, device)
        refusal = elsewhere or backend.probe(device)
        if not isinstance(refusal, Refusal | None):
            raise TypeError(f"probe returned {refusal!r}, not None or a Refusal")
    except UsageError:
        raise  # a mistyped setting is the user's to mend, not a broken backend
    except Exception as error:  # a plug-in can raise anything, and must not stop the rest
        reason = f"{entry.value} raised {type(error).__name__}: {error}"
        remedy = "Upgrade or uninstall the package that provides it."
        return ProbeVerdict(name, "broken", Refusal(reason, remedy), error=error)
    status = "unusable" if refusal else "usable"
    return ProbeVerdict(name, status, refusal, backend, meant_for_device=elsewhere is None)


def _examine_all(device: Device, forced: str | None) -> list[ProbeVerdict]:
    verdicts: list[ProbeVerdict] = []
    for entry in _entries():
        name = entry.name.lower()
        if any(verdict.name == name for verdict in verdicts):
            clash = Refusal(f"{entry.value} takes a name that is in use", "Rename its entry point.")
            verdicts.append(ProbeVerdict(name, "broken", clash))
        else:
            verdicts.append(_examine(entry, device, name == forced))
    return verdicts


def _warn_of_misspellings(backend: Backend) -> None:
    """A method whose name is slightly off would never be called, and nothing else would say so."""
    known = [name for name in {*vars(Backend), *OPERATIONS} if not name.startswith("_")]
    for kind in type(backend).__mro__:
        for name in vars(kind).keys() - set(known) if issubclass(kind, Backend) else ():
            near = get_close_matches(name.lower(), known, 1, _LIKENESS)
            if near and not name.startswith("_") and near[0] not in vars(kind):
                warnings.warn(
                    f"vendor_layers: backend {backend.name} has {kind.__name__}.{name}, which "
                    f"nothing uses. Did you mean {near[0]}? If it is a helper, start its name "
                    "with an underscore.",
                    stacklevel=1,
                )


def _forced(name: str, verdicts: list[ProbeVerdict]) -> ProbeVerdict:
    verdict = next((verdict for verdict in verdicts if verdict.name == name), None)
    if verdict is not None and verdict.status == "usable":
        return verdict
    refusal = verdict.refusal if verdict and verdict.refusal else Refusal("no such backend exists")
    usable = ", ".join(other.name for other in verdicts if other.status == "usable")
    raise BackendError(
        f"VENDOR_LAYERS_BACKEND={name} cannot be honoured: {refusal.reason}. "
        f"{refusal.remedy + ' ' if refusal.remedy else ''}Available here: {usable}."
    ) from (verdict.error if verdict else None)


def _rank(verdict: ProbeVerdict) -> tuple[float, str]:
    # A backend that failed to load might have outranked any other.
    return -(verdict.backend.priority if verdict.backend else float("inf")), verdict.name


def choose_backend(device: Device) -> tuple[Backend, list[ProbeVerdict], Fallbacks]:
    settings.check_names()
    fallbacks = Fallbacks()
    forced = settings.backend()
    verdicts = _examine_all(device, forced)  # the built-in ones import `ops`, which declares all
    for verdict in verdicts:
        if verdict.backend is not None and verdict.meant_for_device:
            _warn_of_misspellings(verdict.backend)
    if forced:
        winner = _forced(forced, verdicts)
    else:
        for winner in sorted(verdicts, key=_rank):
            if winner.refusal is None:
                break
            if winner.meant_for_device:
                fallbacks.record(f"backend {winner.name}", winner.refusal, winner.error)
    if winner.backend is None or winner.refusal is not None:
        raise BackendError(f"No backend can run on {device.type}. Reinstall vendor_layers.")
    for verdict in verdicts:
        if verdict.status == "usable" and verdict is not winner:
            why = f"VENDOR_LAYERS_BACKEND={forced}" if forced else f"{winner.name} ranks higher"
            verdict.refusal = Refusal(why, f"Set VENDOR_LAYERS_BACKEND={verdict.name} to use it.")
    winner.status = "chosen"
    return winner.backend, verdicts, fallbacks
