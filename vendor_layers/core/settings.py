"""The only reader of environment variables.

Values are read as people type them: any letter case, stray spaces, and empty as unset. A name that
looks like ours but that nothing reads is reported.
"""

from __future__ import annotations

import functools
import math
import os
import re
import warnings
from pathlib import Path

from vendor_layers.core.byte_sizes import parse_size
from vendor_layers.errors import UsageError

DEFAULT_TIMEOUT_SECONDS = 600.0
ENTRY_POINT_GROUP = "vendor_layers.backends"
_PREFIX = "VENDOR_LAYERS_"
VARIABLES = (
    "VENDOR_LAYERS_ALLOW_FALLBACKS",
    "VENDOR_LAYERS_BACKEND",
    "VENDOR_LAYERS_DEVICE",
    "VENDOR_LAYERS_EMULATED_ATTENTION",
    "VENDOR_LAYERS_EMULATED_CARD_SIZE",
    "VENDOR_LAYERS_EMULATED_CHIP",
    "VENDOR_LAYERS_EMULATED_PADDLE_XPU",
    "VENDOR_LAYERS_EMULATED_SPELLING",
    "VENDOR_LAYERS_MAX_CPU_ISA",
    "VENDOR_LAYERS_NO_POOL",
    "VENDOR_LAYERS_NPU_CHIP",
    "VENDOR_LAYERS_STRICT",
    "VENDOR_LAYERS_TIMEOUT",
)
_SET_BY_THE_LAUNCHER = re.compile(r"VENDOR_LAYERS_(EMULATED|EMULATED_COUNT|RESTART|RESCUE_MARKER)")
_MOST_TYPOS = 2
_TRUE = ("1", "true", "yes", "on")
_FALSE = ("0", "false", "no", "off")


def text(name: str) -> str | None:
    """The variable without surrounding spaces, or None if it is unset or empty."""
    if name.startswith(_PREFIX):
        _check_names_once()
    return os.environ.get(name, "").strip() or None


def env_lower(name: str) -> str | None:
    """An environment variable in lower case, or None if it is unset or empty."""
    value = text(name)
    return value.lower() if value else None


def flag(name: str) -> bool:
    """Whether a switch in the environment is on. A value that is neither on nor off raises."""
    value = env_lower(name)
    if value is None or value in _FALSE:
        return False
    if value in _TRUE:
        return True
    raise UsageError(
        f"{name}={text(name)!r} is not a switch. "
        f"Use one of {', '.join(_TRUE)} for on, or {', '.join(_FALSE)} for off."
    )


def inherited() -> dict[str, str]:
    """A copy of the whole environment, for a child process."""
    return dict(os.environ)


def device() -> tuple[str, int | None] | None:
    """The requested device type and index, or None to detect them."""
    value = env_lower("VENDOR_LAYERS_DEVICE")
    if value is None or value == "auto":
        return None
    match = re.fullmatch(r"([a-z_][a-z0-9_]*)(?:\s*:\s*([0-9]{1,6}))?", value)
    if match is None:
        raise UsageError(
            f"VENDOR_LAYERS_DEVICE={value!r} is not a device. Use auto, or a type with an "
            "optional index, such as cpu, gpu:0 or npu:1."
        )
    return match[1], None if match[2] is None else int(match[2])


def backend() -> str | None:
    """The name of the forced backend, or None to choose one."""
    value = env_lower("VENDOR_LAYERS_BACKEND")
    return None if value == "auto" else value


def strict() -> bool:
    return flag("VENDOR_LAYERS_STRICT")


def allowed_fallbacks() -> set[str]:
    """The names, in lower case, of the fallbacks that strict mode lets through."""
    names = (env_lower("VENDOR_LAYERS_ALLOW_FALLBACKS") or "").split(",")
    return {" ".join(name.split()) for name in names} - {""}


def timeout() -> float:
    """Seconds that a rank waits in one of our collectives."""
    value = text("VENDOR_LAYERS_TIMEOUT")
    if value is None:
        return DEFAULT_TIMEOUT_SECONDS
    try:
        seconds = float(value)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise UsageError(
            f"VENDOR_LAYERS_TIMEOUT={value!r} is not a duration. "
            "Give a positive number of seconds, such as 600."
        )
    return seconds


def cache_folder() -> Path:
    """Where compiled code is kept between runs."""
    return Path(text("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "vendor_layers"


def rescue_marker() -> Path | None:
    """While this file exists, our launcher gives the rank time to outlive another's failure."""
    name = text("VENDOR_LAYERS_RESCUE_MARKER")
    return Path(name) if name else None


def emulated() -> str | None:
    """The device that the emulator is standing in for. Only reports may depend on this."""
    return env_lower("VENDOR_LAYERS_EMULATED")


def emulated_card_size() -> int | None:
    """The bytes of memory on each emulated device, or None for as many as the host has."""
    value = text(name := "VENDOR_LAYERS_EMULATED_CARD_SIZE")
    return None if value is None else parse_size(name, value)


def outside_backends() -> set[str]:
    """The names of the backends that other packages have installed. None is imported."""
    from importlib.metadata import entry_points  # slow to import, and seldom needed

    return {entry.name.lower() for entry in entry_points(group=ENTRY_POINT_GROUP)}


def typos(typed: str, meant: str) -> int:
    """How many letters are missing, added, wrong, or swapped with their neighbour."""
    rows = [list(range(len(meant) + 1))]
    for i, letter in enumerate(typed, 1):
        row = [i]
        for j, other in enumerate(meant, 1):
            least = min(row[-1] + 1, rows[-1][j] + 1, rows[-1][j - 1] + (letter != other))
            if i > 1 and j > 1 and (typed[i - 2], letter) == (other, meant[j - 2]):
                least = min(least, rows[-2][j - 2] + 1)
            row.append(least)
        rows.append(row)
    return rows[-1][-1]


def _letters(name: str) -> str:
    return re.sub(r"[^A-Z0-9]", "", name.upper())


def unread_variables() -> list[str]:
    """The variables that are set and look like ours, but that neither we nor a backend read."""
    prefix = _letters(_PREFIX)
    names = [
        name
        for name, value in os.environ.items()
        if value.strip() and name not in VARIABLES and not _SET_BY_THE_LAUNCHER.fullmatch(name)
        if name[:1] in "Vv" and typos(_letters(name)[: len(prefix)], prefix) <= _MOST_TYPOS
    ]
    backends = outside_backends() if names else ()
    theirs = tuple(f"{_PREFIX}{re.sub('[^A-Z0-9]', '_', name.upper())}_" for name in backends)
    return sorted(name for name in names if not f"{name}_".startswith(theirs))


def check_names() -> None:
    """Refuse a misspelt variable, since the job would run without a setting that was asked for.

    A name that is far from all of ours may be the user's or a cluster's own, so it only warns.
    """
    for name in unread_variables():
        distances = {known: typos(_letters(name), _letters(known)) for known in VARIABLES}
        nearest = min(
            VARIABLES, key=lambda known: (_letters(known) not in _letters(name), distances[known])
        )
        if distances[nearest] <= _MOST_TYPOS:
            raise UsageError(
                f"{name} is set, but there is no such variable. Did you mean {nearest}? "
                "Correct its name, or unset it."
            )
        warnings.warn(
            f"vendor_layers: {name} is set, but is not one of our variables. The nearest is "
            f"{nearest}. A backend's own variables start with {_PREFIX}, its name and an "
            "underscore.",
            stacklevel=1,
        )


_check_names_once = functools.cache(check_names)
