"""A quantised stack of experts. Each matrix is encoded as a linear layer's weight would be."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from vendor_layers.core import quant_formats
from vendor_layers.errors import UsageError
from vendor_layers.ops.arguments import zeros_from
from vendor_layers.ops.grouped import matrix_of
from vendor_layers.paddle_internals.amp import autocast_dtype, without_autocast
from vendor_layers.parallel.tensor.matmuls import Matmuls, require_dtype
from vendor_layers.parallel.tensor.quantized_weight import Encoding, Lines, QuantizedMatmuls
from vendor_layers.resolver import resolve
from vendor_layers.tensors.dtypes import cast, widened
from vendor_layers.tensors.function import Mapping


@dataclass(eq=False)
class StackEncoding(Encoding):
    """`shard` is split by expert first. The codes and the scales are stacks too."""

    @property
    def experts(self) -> range:
        """This rank's."""
        return range(*self.shard.ranges[0])

    @cached_property
    def matrix(self) -> Encoding:
        """That of any one expert, but for its scales."""
        return Encoding(self.kind, self.shard.of_matrix, self.dtype, self.is_transposed)

    def _of_expert(self, index: int) -> Encoding:
        one = object.__new__(Encoding)
        scales = None if self.scales is None else matrix_of(self.scales, index)
        vars(one).update(vars(self.matrix), scales=scales, starts=self.matrix.starts)
        return one

    def encode_each(self, lines_of: Callable[[int], Lines]) -> tuple[np.ndarray, np.ndarray]:
        """`lines_of` takes an expert's number in the whole stack."""
        codes = np.empty(self.codes_shape, quant_formats.DTYPES[self.kind])
        scales = np.empty(self.scales_shape, np.float32)
        for index, expert in enumerate(self.experts):
            codes[index], scales[index] = self.matrix.encode(lines_of(expert))
        return codes, scales

    def values(self, weight: Tensor, dtype: Any) -> Tensor:
        held = range(len(self.experts))
        return paddle.stack([self._of_expert(n).values(matrix_of(weight, n), dtype) for n in held])

    def product(self, rows: Tensor, weight: Tensor, counts: Sequence[int]) -> Tensor:
        """As `grouped_matmul`. No decoded matrix outlives its product, in either direction."""
        if not weight.stop_gradient:
            raise UsageError("A quantised weight cannot be trained. Use lora.attach on it.")
        dispatcher = resolve()
        if dispatcher.device != "cpu":
            rows = cast(rows, autocast_dtype() or rows.dtype)
            require_dtype(dispatcher, rows.dtype)
        if not any(counts):
            return zeros_from([0, self.shard.shape[2]], rows)
        times = partial(self._times, Matmuls(dispatcher), weight, counts)
        there, back = partial(times, False), partial(times, True)
        wide = widened(rows) if dispatcher.device == "cpu" else rows
        return cast(Mapping(there, back)(wide), rows.dtype)

    def _times(
        self, plain: Matmuls, weight: Tensor, counts: Sequence[int], transpose: bool, x: Tensor
    ) -> Tensor:
        runs, products = paddle.split(x, [count for count in counts if count]), []
        used = [index for index, count in enumerate(counts) if count]
        with without_autocast():
            for run, index in zip(runs, used, strict=True):
                matmuls = QuantizedMatmuls(plain, self._of_expert(index))
                products.append(matmuls.matmul(run, matrix_of(weight, index), False, transpose))
        return paddle.concat(products)
