"""Amounts of memory, as people type and read them."""

from __future__ import annotations

import re
from fractions import Fraction

from vendor_layers.errors import UsageError

_PREFIXES = "KMGT"
_MOST_BYTES = 2**60


def parse_size(name: str, text: str) -> int:
    """The bytes in a text such as `64GiB`. `name` is the option or variable that it came from."""
    found = re.fullmatch(r"(\d{1,20}(?:\.\d{1,20})?) *(?:([KMGT])(I?B)?|B)", text.strip().upper())
    if found:
        number, prefix, suffix = found.groups()
        power = _PREFIXES.index(prefix) + 1 if prefix else 0
        size = int(Fraction(number) * (1000 if suffix == "B" else 1024) ** power)
        if 0 < size <= _MOST_BYTES:
            return size
    raise UsageError(
        f"{name} is {text!r}, which is not an amount of memory. Give a number above 0 and a unit, "
        "such as 64GiB or 500MB."
    )


def format_size(size: float) -> str:
    """In the largest binary unit that it fills."""
    power = sum(size >= 1024 ** (n + 1) for n in range(len(_PREFIXES)))
    return f"{size / 1024**power:.2f} {_PREFIXES[power - 1]}iB" if power else f"{size:.0f} B"
