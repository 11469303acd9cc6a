"""Backends that each have one fault, which the kit must find."""

from planted import blocks, collectives, decoders, layers, operations, packed, products  # noqa: F401
from planted.library import FAULTS

__all__ = ["FAULTS"]
