"""A shard of a large random matrix, without ever holding the matrix.

The CPU's generator gives the same values in several draws as in one. An accelerator's does not.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from paddle import Tensor

from vendor_layers.core.layout import Range, Shard
from vendor_layers.mesh.records import local_shape
from vendor_layers.paddle_internals import operators
from vendor_layers.paddle_internals.lazy import for_runs_of_rows
from vendor_layers.paddle_internals.parameters import Parameter
from vendor_layers.paddle_internals.storage import host_array
from vendor_layers.resolver import resolve

_RUN_VALUES = 1 << 18


def drawn_in_runs(initializer: Any, shards: Sequence[Shard], dtype: Any) -> Tensor | None:
    """None if only a draw of the whole is sure to give its values."""
    shape, own_shape = shards[0].layout.shape, local_shape(shards)
    is_large = len(shape) == 2 and shape[0] * shape[1] > _RUN_VALUES and 0 not in own_shape
    if not is_large or resolve().device != "cpu":
        return None
    if (piecewise := for_runs_of_rows(initializer, shape)) is None:
        return None
    spans: list[tuple[Range, ...]] = [((0, size),) for size in shape]
    for shard in (shard for shard in shards if shard.is_split):
        spans[shard.layout.axis or 0] = shard.ranges
    rows, columns = (np.concatenate([np.arange(*span) for span in along]) for along in spans)
    out = operators.empty(own_shape, dtype)
    bits = np.dtype(f"u{out.element_size()}")
    into = host_array(out, bits, writable=True)
    step = 2 * max(1, _RUN_VALUES // (2 * shape[1]))  # normal values are drawn in pairs
    for first in range(0, shape[0], step):
        run = Parameter([min(step, shape[0] - first), shape[1]], dtype)
        piecewise(run, None)
        mine = slice(*np.searchsorted(rows, [first, first + step]))
        into[mine] = host_array(run, bits)[rows[mine] - first].take(columns, 1)
    return out
