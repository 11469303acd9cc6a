"""XPUs multiply float32 in TF32 by default, which is no fault, but would hide smaller ones.

So such a case runs with the vendor's variables for full precision, and its plain variant runs again
in the user's own mode, at the precision of TF32.
"""

from __future__ import annotations

import os
from contextlib import AbstractContextManager
from unittest import mock

from vendor_layers.testing.kit.cases import AXES, LINEARS, PRODUCTS, Case

# Paddle reads them at each call. The first also replaces the int16 products of older cards.
FULL_PRECISION = {"XPU_PADDLE_FC_FLOAT": "1", "XPU_PADDLE_FA_TGEMM_FLOAT": "1"}
NOTE = (
    "An XPU multiplies float32 in TF32 by default. Float32 cases ran with "
    f"{' '.join(f'{name}={value}' for name, value in FULL_PRECISION.items())}, and the plain ones "
    "again without, at the tolerance of float16. Set both to train in full precision."
)


def rounds_products(device: str) -> bool:
    return device == "xpu"


def runs_again_in_tf32(case: Case) -> bool:
    multiplies = case.subject in PRODUCTS | LINEARS | AXES or case.subject.endswith(
        ("matmul", "attention")
    )
    return multiplies and case.variant == "plain"


def full_precision() -> AbstractContextManager[object]:
    return mock.patch.dict(os.environ, FULL_PRECISION)
