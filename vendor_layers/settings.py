"""The only reader of environment variables.

Values are read as people type them: any letter case, stray spaces, and empty as unset.
"""

from __future__ import annotations

import math
import os
import re
from pathlib import Path

from vendor_layers.errors import UsageError

DEFAULT_TIMEOUT_SECONDS = 600.0
_TRUE = ("1", "true", "yes", "on")
_FALSE = ("0", "false", "no", "off")


def text(name: str) -> str | None:
    """The variable without surrounding spaces, or None if it is unset or empty."""
    return os.environ.get(name, "").strip() or None


def word(name: str) -> str | None:
    """An environment variable in lower case, or None if it is unset or empty."""
    value = text(name)
    return value.lower() if value else None


def flag(name: str) -> bool:
    """Whether a switch in the environment is on. A value that is neither on nor off raises."""
    value = word(name)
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
    value = word("VENDOR_LAYERS_DEVICE")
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
    value = word("VENDOR_LAYERS_BACKEND")
    return None if value == "auto" else value


def strict() -> bool:
    return flag("VENDOR_LAYERS_STRICT")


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
    return Path(text("XDG_CACHE_HOME") or Path.home() / ".cache") / "vendor_layers"


def emulated() -> str | None:
    """The device that the emulator is standing in for. Only reports may depend on this."""
    return word("VENDOR_LAYERS_EMULATED")
