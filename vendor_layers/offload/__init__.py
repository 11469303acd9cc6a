"""Ways to train in less device memory, with the same results bit for bit."""

from vendor_layers.offload.layer_patches import activations
from vendor_layers.offload.optimizer_patches import master_remainders, optimizer_state

__all__ = ["activations", "master_remainders", "optimizer_state"]
