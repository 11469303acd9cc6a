"""`parallelize`: makes a plain Paddle model tensor-parallel. See docs/guides/fine-tuning.md."""

from vendor_layers.plan.applying import parallelize
from vendor_layers.plan.styles import Colwise, Head, Replicated, Rowwise, Vocabwise

__all__ = ["Colwise", "Head", "Replicated", "Rowwise", "Vocabwise", "parallelize"]
