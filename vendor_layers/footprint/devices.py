"""Which operations each backend fuses in training, as far as that decides memory."""

from __future__ import annotations

from dataclasses import dataclass

FLOAT32, BFLOAT16, FLOAT16 = PRECISIONS = ("float32", "bfloat16", "float16")
_HALVES = (BFLOAT16, FLOAT16)
_FLASH_WIDTHS = range(8, 257, 8)


@dataclass(frozen=True)
class Kernels:
    """The first five list the dtypes in which the device has that.

    Attributes:
        rotary_widths, flash_widths: The widths of a head that those kernels take.
        has_any_rotary: The rotary kernel also takes interleaved pairs and a table for each row.
        rotary_keeps_input: As the plug-ins' operators do, although their gradients do not read it.
        flash_drops: The attention kernel takes a dropout too.
        has_windows, has_combine: There is a kernel for a window, and for the experts' weighted sum.
        has_vendors_layers: The norm and the linear layers are `paddle_xpu`'s, as emulated.
        prunes_products: Paddle does not keep a factor whose partner takes no gradient.
        accumulates: A product can be added to a float32 gradient in place.
    """

    matmul: tuple[str, ...] = PRECISIONS
    norm: tuple[str, ...] = PRECISIONS
    rotary: tuple[str, ...] = PRECISIONS
    swiglu: tuple[str, ...] = PRECISIONS
    flash: tuple[str, ...] = ()
    rotary_widths: range = range(2, 2**16, 2)
    flash_widths: range = _FLASH_WIDTHS
    has_any_rotary: bool = False
    rotary_keeps_input: bool = False
    flash_drops: bool = True
    has_windows: bool = False
    has_combine: bool = False
    has_vendors_layers: bool = False
    prunes_products: bool = True
    accumulates: bool = True


DEVICES = {
    "npu": Kernels(
        flash=_HALVES,
        rotary_widths=range(128, 129),
        flash_widths=range(1, 769),
        rotary_keeps_input=True,
        flash_drops=False,
    ),
    "xpu": Kernels(
        flash=PRECISIONS,
        has_any_rotary=True,
        has_windows=True,
        has_combine=True,
        has_vendors_layers=True,
    ),
    "mlu": Kernels(
        matmul=(FLOAT32, FLOAT16),
        norm=(FLOAT32, FLOAT16),
        rotary=(FLOAT32, FLOAT16),
        swiglu=(),
        rotary_keeps_input=True,
        prunes_products=False,
        accumulates=False,
    ),
    "sdaa": Kernels(
        norm=(FLOAT32,),
        rotary=(FLOAT32,),
        swiglu=(FLOAT32,),
        rotary_widths=range(128, 129),
        prunes_products=False,
        accumulates=False,
    ),
    "gpu": Kernels(norm=(FLOAT32, BFLOAT16), flash=_HALVES),
}
