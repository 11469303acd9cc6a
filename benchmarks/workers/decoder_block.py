"""One block of the package's decoder, at the benchmarks' sizes."""

from __future__ import annotations

import numpy as np
from paddle import Tensor
from timing import FFN, HEADS, HIDDEN

from vendor_layers.models import Config
from vendor_layers.models.block import Block
from vendor_layers.models.inputs import rotary_tables
from vendor_layers.models.layout import ActivationLayout

CONFIG = Config(1, HIDDEN, FFN, 1, HEADS)


def new_block(sequence_parallel: bool = False) -> Block:
    return Block(ActivationLayout.on_this_mesh(CONFIG, sequence_parallel))


def tables_for(tokens: int) -> tuple[Tensor, Tensor]:
    return rotary_tables(CONFIG, np.arange(tokens)[None], np.array([tokens]))[0]
