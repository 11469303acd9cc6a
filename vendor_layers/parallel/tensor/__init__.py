"""Tensor and sequence parallelism: mappings, linear layers and the loss."""
