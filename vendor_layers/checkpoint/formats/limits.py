"""The most that we read. A small file could otherwise ask for any amount of time or memory."""

from __future__ import annotations

from typing import Any

from vendor_layers.errors import CheckpointError

MANIFEST_BYTES = 512 << 20  # about three million pieces
JSON_BYTES = 64 << 20  # any other JSON file, and a rank's `extra`
LAYOUT_FILE_BYTES = 1 << 20
HEADER_BYTES = 100_000_008  # the safetensors library's own
NESTING = 100
JSON_VALUES = 20_000_000
PICKLE_STEPS = PICKLE_VALUES = 3_000_000  # about 100,000 tensors
PICKLE_GROWTH = 8  # a pickle may refer to its own bytes again, as tied weights do
DEGREE = 4096
AXES = 32  # of a tensor
FUSED_PARTS = 1024


def require(what: str, found: int, limit: int) -> None:
    """`what` reads as in "the size of a.json in bytes"."""
    if found > limit:
        raise CheckpointError(
            f"{what[0].upper()}{what[1:]} is over the limit of {limit:,}. No model needs that "
            "much, so check that the file is what you take it for."
        )


def require_few_values(name: object, json_text: bytes) -> None:
    """Before it is parsed. Every value but the first follows one of these characters."""
    count = sum(map(json_text.count, (b",", b"[", b"{")))
    require(f"the number of values in {name}", count, JSON_VALUES)


def require_modest(
    name: object, data: Any, most_values: int | None = None, nesting: int = NESTING
) -> None:
    """Count a container each time that it is referred to, as any walk over `data` would."""
    level, values, depth = [data], 0, 0
    while level := [item for item in level if isinstance(item, dict | list | tuple)]:
        require(f"the nesting of {name}", depth := depth + 1, nesting)
        if most_values is not None:
            values += sum(map(len, level))
            require(f"the number of values in {name}", values, most_values)
        level = [item for c in level for item in (c.values() if isinstance(c, dict) else c)]
