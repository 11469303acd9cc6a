"""Values that have been read for a tensor of the model, and not yet assigned."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from vendor_layers.checkpoint.formats.dtypes import FLOATS, convert_in_range, raw
from vendor_layers.checkpoint.formats.naming import Source
from vendor_layers.checkpoint.formats.reader import Reader
from vendor_layers.checkpoint.formats.values import Values
from vendor_layers.checkpoint.live.model import DECLARE_PARTS, LocalTensor
from vendor_layers.errors import CheckpointError
from vendor_layers.paddle_internals.lazy import claim_blank
from vendor_layers.paddle_internals.storage import host_array
from vendor_layers.parallel.expert.quantized_stack import StackEncoding


@dataclass
class Staged:
    """`arrays` has the shard in `dtype`, or a quantised weight's codes and scales."""

    local: LocalTensor
    arrays: tuple[np.ndarray, ...]
    dtype: str

    @classmethod
    def read(cls, reader: Reader, local: LocalTensor, source: Source) -> Staged:
        stored, values = source.stored, Values(reader, source.stored)
        is_blank = claim_blank(local.tensor)
        where = f"{stored.name} in {reader.contents.folder}"
        dtype = local.dtype if local.encoding is None else "float32"
        if values.dtype != dtype and not {values.dtype, dtype} <= set(FLOATS):
            raise CheckpointError(
                f"{where} is {values.dtype}, but the model needs {dtype}. Only "
                f"{', '.join(FLOATS)} convert to one another."
            )
        if local.has_unknown_parts and stored.degree != local.shard.degree:
            raise CheckpointError(
                f"{where} is a fused layer, stored at degree {stored.degree}, and its library does "
                f"not say how to split it at degree {local.shard.degree}. {DECLARE_PARTS}"
            )
        if local.encoding is not None:  # codes that are decoded and encoded again stay the same
            axis = int(local.encoding.is_transposed != source.is_transposed)
            if isinstance(local.encoding, StackEncoding):
                arrays = local.encoding.encode_each(
                    lambda expert: functools.partial(values.of_expert(expert).lines, axis)
                )
            else:
                arrays = local.encoding.encode(functools.partial(values.lines, axis))
            # With no values to lose, the codes go to their place now and are not held twice.
            if is_blank and local.tensor.place.is_cpu_place():
                codes = host_array(local.tensor, arrays[0].dtype, writable=True)
                codes[...] = arrays[0]
                arrays = codes, arrays[1]
            return cls(local, arrays, local.dtype)
        if source.is_transposed:
            array = values.shard(local.shard.transposed).swapaxes(-1, -2)
        else:
            array = values.shard(local.shard)
        staged = cls(local, (local.cut(array),), values.dtype)
        # Only widening, which cannot overflow, waits for the assignment.
        return staged.converted() if local.tensor.element_size() <= array.itemsize else staged

    def converted(self, dtype: str | None = None) -> Staged:
        dtype = dtype or self.local.dtype
        arrays = (convert_in_range(self.local.name, a, self.dtype, dtype) for a in self.arrays)
        return Staged(self.local, tuple(arrays), dtype)

    def equals(self, other: Staged) -> bool:
        pairs = zip(self.arrays, other.converted(self.dtype).arrays, strict=True)
        return all(raw(mine) == raw(theirs) for mine, theirs in pairs)

    def assign(self) -> None:
        if self.local.encoding is None:
            self.local.set(np.asarray(self.converted().arrays[0], order="C"))
        else:
            self.local.encoding.assign(self.local.tensor, *self.arrays)
