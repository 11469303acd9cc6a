"""What a backend's kernels of attention are told about a call, and what a block gives."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import numpy as np
    from paddle import Tensor


@dataclass(frozen=True, eq=False)
class Documents:
    """Where the documents of a packed batch lie. Reading this never waits for the device.

    Attributes:
        offsets: int64, in the batch's rows laid end to end: 0, and then the end of each document.
            No document is empty or crosses from one row into the next.
    """

    offsets: np.ndarray

    @property
    def lengths(self) -> np.ndarray:
        """How many tokens each document has."""
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def longest(self) -> int:
        """How many tokens the longest document has."""
        return int(self.lengths.max())


@dataclass(frozen=True, eq=False)
class AttentionOptions:
    """A query sees a key only if all of these allow it. A kernel must refuse any that it lacks.

    Attributes:
        causal: Later keys are hidden. The last query is aligned with the last key.
        mask: Four axes that broadcast to `[batch, heads, queries, keys]`. Bools, of which True
            attends, or floats to add to the scores.
        scale: What the products of queries and keys are multiplied by.
        documents: A token sees only its own document. There are then as many queries as keys.
        window: How many keys a query sees, its own included. `causal` is then true.
        dropout: The chance that a weight is dropped. Only `Backend.attention_block` and its
            gradient get one above 0.
        seed: Below 2^62. It alone, with the shapes, decides which weights are dropped.
    """

    causal: bool
    mask: Tensor | None
    scale: float
    documents: Documents | None = None
    window: int | None = None
    dropout: float = 0.0
    seed: int = 0

    @property
    def is_packed(self) -> bool:
        """Whether there are documents or a window, which `Backend.attention` is never given."""
        return self.documents is not None or self.window is not None


class AttentionResult(NamedTuple):
    """Attention to some keys. Each query's log-sum-exp, before dropout, is `peak + log(total)`.

    The two are kept apart because a peak from a bias of -1e9 would swallow the other. A kernel
    that gives only the log-sum-exp returns it as `peak` with a `total` of ones, and refuses a
    mask of floats.

    Attributes:
        out: `[batch, queries, heads, value width]`, in the dtype of the queries.
        peak: `[batch, queries, heads, 1]`, at least float32: the largest score, or one near it.
        total: Likewise: the sum of `exp(score - peak)`.
    """

    out: Tensor
    peak: Tensor
    total: Tensor
