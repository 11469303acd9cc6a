"""The warning for a call beyond a limit that the vendor's code does not check."""

import warnings


def note_unwritten(operator: str, rule: str) -> None:
    warnings.warn(
        f"vendor_layers: {operator} needs {rule}. The card would return unwritten memory without "
        "an error, so the emulator returns NaN.",
        RuntimeWarning,
        stacklevel=3,
    )
