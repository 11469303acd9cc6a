"""The answer of a backend or a transport that cannot serve."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Refusal:
    """Why a backend or one of its operations cannot serve, and what the user can do about it."""

    reason: str
    remedy: str = ""


class Unsupported(Refusal):
    """From `implementation` or `layer`: the chip or the build has no such kernel by design.

    A plain `Refusal` from those says that a library is missing or broken, which fails the kit.
    """
