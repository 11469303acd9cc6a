"""A float32 master weight as its bfloat16 parameter and a remainder, exactly.

The parameter is the master weight rounded, so as 32-bit integers the two differ by less than 65536.
That takes 17 bits. Sixteen would not do even for rounding to nearest, where both ties go to the
even neighbour, which thus stands for 65537 master weights. With the sign as a bit of its own,
nothing depends on how the device's optimizer rounds.

The arithmetic is in float32, which is exact for these integers and has the most kernels on every
device. No cast meets a value out of its range, since some devices wrap and others saturate.
"""

from __future__ import annotations

from collections.abc import Iterator

import paddle
from paddle import Tensor

from vendor_layers.offload.transfers import device_copy
from vendor_layers.paddle_internals import operators
from vendor_layers.paddle_internals.amp import without_autocast
from vendor_layers.paddle_internals.storage import alias, reshaped_alias, retyped, shared_run
from vendor_layers.tensors.views import contiguous

_SPAN, _BYTE = 65536, 8


class Remainder:
    """What a master weight has beyond its parameter.

    Attributes:
        low: For each value, the low 16 bits of the difference, less 32768.
        signs: A bit for each value, set where the difference is negative.
        run: How many values are worked on at a time, which bounds the temporaries.
    """

    def __init__(self, size: int, run: int) -> None:
        self.size, self.run = size, _bytes_for(run) * _BYTE
        self.low = operators.empty([size], paddle.int16)
        self.signs = operators.empty([_bytes_for(size)], paddle.uint8)

    def _runs(self, *whole: Tensor) -> Iterator[list[Tensor]]:
        """Views of these flat tensors, of which the last is the signs."""
        for start in range(0, self.size, self.run):
            stop = min(start + self.run, self.size)
            views = [shared_run(x, start, stop) for x in whole[:-1]]
            yield [*views, shared_run(whole[-1], start // _BYTE, _bytes_for(stop))]

    @paddle.no_grad()
    def take(self, master: Tensor, parameter: Tensor) -> None:
        """Both must be on the device, as this is."""
        whole = _bits(master), _flat(parameter), self.low, self.signs
        with without_autocast():
            for bits, rounded, low, signs in self._runs(*whole):
                difference = (bits - _bits(rounded.astype("float32"))).astype("float32")
                difference = difference.clip(1 - _SPAN, _SPAN - 1)  # only a NaN's can be more
                is_negative = difference.clip(-1, 0).scale(-1)
                stored = difference + is_negative.scale(_SPAN, -_SPAN // 2)
                low.copy_(stored.astype("int32").astype("int16"), False)
                signs.copy_(_packed(is_negative), False)

    @paddle.no_grad()
    def joined(self, parameter: Tensor) -> Tensor:
        """The master weight, on the device."""
        master = operators.empty(parameter.shape, paddle.float32)
        whole = _flat(master), _flat(parameter), device_copy(self.low), device_copy(self.signs)
        with without_autocast():
            for values, rounded, low, signs in self._runs(*whole):
                is_negative, wide = _unpacked(signs, low.shape[0]), rounded.astype("float32")
                difference = low.astype("int32").astype("float32")
                difference += is_negative.scale(-_SPAN, _SPAN // 2)
                exact = retyped(_bits(wide) + difference.astype("int32"), wide.dtype, wide.size)
                # A zero that was assigned by hand, less an old remainder, has the bits of a NaN.
                values.copy_(paddle.where(exact == exact, exact, wide), False)
        return master


def _bytes_for(bits: int) -> int:
    return -(-bits // _BYTE)


def _flat(x: Tensor) -> Tensor:
    return reshaped_alias(contiguous(alias(x)), [x.size])


def _bits(x: Tensor) -> Tensor:
    return retyped(contiguous(x), paddle.int32, x.size)


def _powers(sign: int) -> Tensor:
    return operators.sent_to_device([[2.0 ** (sign * bit) for bit in range(_BYTE)]], "float32")


def _packed(flags: Tensor) -> Tensor:
    if padding := -flags.size % _BYTE:
        flags = paddle.concat([flags, paddle.zeros([padding], "float32")])
    rows = reshaped_alias(flags, [flags.size // _BYTE, _BYTE])
    return (rows * _powers(1)).sum(1).astype("int32").astype("uint8")


def _unpacked(packed: Tensor, size: int) -> Tensor:
    column = reshaped_alias(packed.astype("int32").astype("float32"), [packed.size, 1])
    shifted = (column * _powers(-1)).floor()
    return shared_run(_flat(shifted - (shifted * 0.5).floor() * 2), 0, size)
