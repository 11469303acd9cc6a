"""A stored tensor's values, whether it holds them or their codes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from vendor_layers.checkpoint.formats.dtypes import FLOATS, convert_in_range
from vendor_layers.checkpoint.formats.reader import Reader
from vendor_layers.checkpoint.formats.stored import Stored
from vendor_layers.core import quant_formats
from vendor_layers.core.layout import Layout, Range, Shard
from vendor_layers.errors import CheckpointError, UsageError


@dataclass(frozen=True)
class _Window(Shard):
    """One span of the layout's axis, in place of a rank's share."""

    span: Range = (0, 0)

    @cached_property
    def ranges(self) -> tuple[Range, ...]:
        return (self.span,)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        shape = list(self.layout.shape)
        for cut in self.cuts:
            shape[cut.layout.axis or 0] = cut.ranges[0][1] - cut.ranges[0][0]
        return tuple(shape)


def layout_of(stored: Stored) -> Layout:
    """That of its values."""
    if stored.encoding is None:
        return stored.layout
    if stored.encoding["kind"] not in (quant_formats.INT8, quant_formats.NF4):
        raise CheckpointError(
            f"{stored.name} is stored as {stored.encoding['kind']}, which this release cannot "
            "decode. Convert it to float32 or bfloat16 with the library that wrote it."
        )
    try:
        return Layout.from_dict(stored.encoding["layout"])
    except (KeyError, UsageError) as error:
        raise CheckpointError(f"The encoding of {stored.name} has no valid layout.") from error


def dtype_of(stored: Stored) -> str:
    return stored.dtype if stored.encoding is None else "float32"


class Values:
    """With `expert`, those of that one matrix of a stack."""

    def __init__(self, reader: Reader, stored: Stored, expert: int | None = None) -> None:
        self._reader, self._stored, self._expert = reader, stored, expert
        self.layout, self.dtype = layout_of(stored), dtype_of(stored)
        encoding = stored.encoding or {}
        self._row_axis = int(bool(encoding.get("transposed")))
        self._packed_axis = encoding.get("packed_axis")
        if encoding:
            self._scales = reader.contents.tensors["model"].get(encoding["tensors"].get("scales"))
            self._check_codes(encoding["kind"])
        if expert is not None:
            self.layout = Layout(self.layout.shape[1:])

    def _check_codes(self, kind: str) -> None:
        packable = (0, 1) if kind == quant_formats.NF4 else (None,)
        if len(self.layout.shape) in (2, 3) and self._packed_axis in packable:
            shape = list((self.layout.transposed if self._row_axis else self.layout).shape)
            scales = "float32", (*shape[:-1], quant_formats.scales_in_a_row(kind, shape[-1]))
            if self._packed_axis is not None:
                shape[self._packed_axis - 2] = (shape[self._packed_axis - 2] + 1) // 2
            found = [s and (s.dtype, s.layout.shape) for s in (self._stored, self._scales)]
            if found == [(quant_formats.DTYPES[kind], tuple(shape)), scales]:
                return
        raise CheckpointError(
            f"The codes and scales of {self._stored.name} do not fit its encoding. Restore the "
            "checkpoint from a copy."
        )

    def whole(self) -> np.ndarray:
        return self.shard(Shard(Layout(self.layout.shape)))

    def shard(self, wanted: Shard) -> np.ndarray:
        encoding = self._stored.encoding
        if encoding is None and self._expert is None:
            return self._reader.read(self._stored, wanted)
        if len(self.layout.shape) == 3:
            return self._decoded_stack(wanted)
        rows, width = self.layout.shape[:: -1 if self._row_axis else 1]
        if encoding is None:
            whole = self._span(self._stored, 0, 0, rows)
        else:
            whole = np.empty((rows, width), np.float32)
            for start, stop in quant_formats.runs(encoding["kind"], 0, rows, rows, width):
                whole[start:stop] = self._decoded(start, stop)
        whole = whole.T if self._row_axis else whole
        for cut in (cut for cut in wanted.cuts if cut.is_split):
            whole = replace(cut.layout, shape=whole.shape).take(whole, cut.degree, cut.rank)
        return whole

    def _decoded_stack(self, wanted: Shard) -> np.ndarray:
        spans = [cut.ranges[0] for cut in wanted.cuts if cut.layout.axis == 0]
        stack = np.empty(wanted.shape, np.float32)
        for index, expert in enumerate(range(*spans[0]) if spans else range(len(stack))):
            stack[index] = self.of_expert(expert).shard(wanted.of_matrix)
        return stack

    def of_expert(self, expert: int) -> Values:
        return Values(self._reader, self._stored, expert)

    def lines(self, axis: int, start: int, stop: int) -> np.ndarray:
        """A span of a matrix's rows, or of its columns as rows, in float32."""
        assert self.dtype in FLOATS
        if self._stored.encoding is None:
            found = self._span(self._stored, axis, start, stop)
            found = convert_in_range(self._stored.name, found, self.dtype, "float32")
            return found.T if axis else found
        if axis == self._row_axis:
            return self._decoded(start, stop)
        return (self.whole().T if axis else self.whole())[start:stop]

    def _span(self, stored: Stored, axis: int, start: int, stop: int) -> np.ndarray:
        shape, expert = stored.layout.shape, self._expert
        if expert is None:
            return self._reader.read(stored, _Window(Layout(shape, axis), span=(start, stop)))
        within = _Window(Layout(shape, axis + 1), span=(start, stop))
        window = _Window(Layout(shape, 0), further=(within,), span=(expert, expert + 1))
        return self._reader.read(stored, window)[0]

    def _decoded(self, start: int, stop: int) -> np.ndarray:
        assert self._stored.encoding is not None and self._scales is not None
        if self._packed_axis == 0:
            packed = self._span(self._stored, 0, start // 2, (stop + 1) // 2)
            found = quant_formats.unpack(packed, 0, stop - start + start % 2)[start % 2 :]
        else:
            found = self._span(self._stored, 0, start, stop)
            if self._packed_axis == 1:
                found = quant_formats.unpack(found, 1, self.layout.shape[1 - self._row_axis])
        scales = self._span(self._scales, 0, start, stop)
        return quant_formats.decode(self._stored.encoding["kind"], found, scales, start)
