"""A result that is cheaper to make again than to keep for a linear layer's backward."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from paddle import Tensor
from zlib_ng.zlib_ng import crc32

from vendor_layers.paddle_internals.storage import host_array

RECIPE = "vendor_recipe"
_LEAST_VALUES = 1 << 17


Checksum = Callable[[Tensor], int]


class Recipe(NamedTuple):
    make: Callable[..., Tensor]
    sources: tuple[Tensor | None, ...]
    versions: list[int]
    # `set_value`, `copy_` and an assignment to `data` leave the version as it was.
    checksum: Checksum
    digest: int


def _versions(*tensors: Tensor | None) -> list[int]:
    return [x.inplace_version for x in tensors if x is not None]


def _crc(x: Tensor) -> int:
    return crc32(host_array(x, np.dtype(f"u{x.element_size()}")).data)


def offer_recipe(
    out: Tensor, make: Callable[..., Tensor], *sources: Tensor | None, checksum: Checksum = _crc
) -> None:
    """`make(*sources)` gives `out` again, from what its own backward keeps anyway.

    It must do so bit for bit, or under `matmul_precision("bfloat16")` to that precision. It counts
    only in host memory, where `out` can be checked for changes without a wait.

    Args:
        checksum: A quicker digest of a contiguous tensor's bytes than CRC-32 on one thread.
    """
    if not out.stop_gradient and out.size >= _LEAST_VALUES and out.place.is_cpu_place():
        setattr(out, RECIPE, Recipe(make, sources, _versions(*sources), checksum, checksum(out)))


def recipe_of(x: Tensor) -> Recipe | None:
    recipe = getattr(x, RECIPE, None)
    if recipe is None or recipe.versions != _versions(*recipe.sources) or not x.is_contiguous():
        return None
    return recipe if recipe.digest == recipe.checksum(x) else None
