"""Completing gradients, clipping, the step, and recompute."""
