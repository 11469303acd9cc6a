"""A result that is cheaper to make again than to keep for a linear layer's backward."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from paddle import Tensor

_RECIPE = "vendor_recipe"
_LEAST_VALUES = 1 << 17


class Recipe(NamedTuple):
    make: Callable[..., Tensor]
    sources: tuple[Tensor | None, ...]
    versions: list[int]


def _versions(*tensors: Tensor | None) -> list[int]:
    return [x.inplace_version for x in tensors if x is not None]


def offer_recipe(out: Tensor, make: Callable[..., Tensor], *sources: Tensor | None) -> None:
    """`make(*sources)` gives `out` again, bit for bit, from what its own backward keeps anyway."""
    if not out.stop_gradient and out.size >= _LEAST_VALUES:
        setattr(out, _RECIPE, Recipe(make, sources, _versions(out, *sources)))


def recipe_of(x: Tensor) -> Recipe | None:
    recipe = getattr(x, _RECIPE, None)
    return recipe if recipe and recipe.versions == _versions(x, *recipe.sources) else None
