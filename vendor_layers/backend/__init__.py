"""The contract that a vendor implements.

A backend overrides only what its device does better. The core owns parameters, bias, reshaping
and gradients, and runs whatever a backend lacks or declines on the portable path.
"""

from vendor_layers.backend.attention_options import AttentionOptions, AttentionResult, Documents
from vendor_layers.backend.block import BlockOptions, BlockResult, BlockWeights
from vendor_layers.backend.contract import FUSED_COLLECTIVES, OPERATIONS, AdamWStep, Backend, Device
from vendor_layers.backend.decoder import (
    Decoder,
    DecoderBlock,
    DecoderWeights,
    Experts,
    GatedMlp,
    LinearMap,
    LowRank,
    Norm,
    Rotation,
)
from vendor_layers.backend.recording import Recording
from vendor_layers.backend.refusal import Refusal, Unsupported
from vendor_layers.backend.token_rule import TokenRule

__all__ = [
    "FUSED_COLLECTIVES",
    "OPERATIONS",
    "AdamWStep",
    "AttentionOptions",
    "AttentionResult",
    "Backend",
    "BlockOptions",
    "BlockResult",
    "BlockWeights",
    "Decoder",
    "DecoderBlock",
    "DecoderWeights",
    "Device",
    "Documents",
    "Experts",
    "GatedMlp",
    "LinearMap",
    "LowRank",
    "Norm",
    "Recording",
    "Refusal",
    "Rotation",
    "TokenRule",
    "Unsupported",
]
