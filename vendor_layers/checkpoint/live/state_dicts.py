"""A state dict of whole tensors, read as if it were a folder."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from paddle import Tensor

from vendor_layers.checkpoint.formats.dtypes import STORAGE, of_paddle_array
from vendor_layers.checkpoint.formats.read_plan import plan
from vendor_layers.checkpoint.formats.reader import Reader
from vendor_layers.checkpoint.formats.stored import Contents, Piece, Stored
from vendor_layers.checkpoint.live.model import LocalTensor
from vendor_layers.core.layout import Layout, Shard
from vendor_layers.errors import UsageError
from vendor_layers.tensors.dtypes import dtype_name

NAME = Path("the state dict")


class StateReader(Reader):
    """Paddle's tensors lie as Paddle's layers do. Arrays may have come from anywhere."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        super().__init__(Contents(NAME, "state dict"))
        self._state = {name: value for name, value in state.items() if hasattr(value, "shape")}
        are_paddles = all(isinstance(value, Tensor) for value in self._state.values())
        self.contents.from_torch = False if are_paddles else None
        for name, value in self._state.items():
            layout, dtype = Layout(tuple(value.shape)), _dtype(value)
            pieces = (Piece.of(layout, 1, 0, name),)
            encoding = None if dtype in STORAGE else {"kind": dtype, "tensors": {}}
            stored = Stored(name, dtype, layout, 1, pieces, encoding=encoding)
            self.contents.tensors["model"][name] = stored

    def read(self, stored: Stored, wanted: Shard) -> np.ndarray:
        out = np.empty(wanted.shape, STORAGE[stored.dtype])
        for copy in plan(stored, wanted):
            out[copy.target] = self._array(copy.piece.file)[copy.source]
        return out

    def _array(self, name: str) -> np.ndarray:
        value = self._state[name]
        if isinstance(value, Tensor):
            return LocalTensor([name], value, Shard(Layout(tuple(value.shape)))).peek()
        try:
            return np.asarray(value)
        except (TypeError, RuntimeError) as error:
            raise UsageError(
                f"{name} in the state dict cannot become an array: {error}. Give Paddle's tensors "
                "or NumPy's arrays."
            ) from error


def _dtype(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return of_paddle_array(value)
    return dtype_name(value.dtype).removeprefix("torch.")
