"""Each stage has its own copy of what a `SharedLayerDesc` does not tie.

A checkpoint that is loaded with other stages must know which copy was used where, and trained.
"""

from __future__ import annotations

from typing import Any

from paddle import Tensor

from vendor_layers.mesh import records
from vendor_layers.paddle_internals import pipeline
from vendor_layers.paddle_internals.storage import has_value

_USES, _IS_TRAINED = "vendor_stage_uses", "vendor_is_trained"


def note(model: Any) -> None:
    """Call it when a `PipelineLayer` is built, and after each backward."""
    for layer, uses in pipeline.shared_layers(model):
        for tensor in (*layer.parameters(), *layer.buffers()):
            setattr(tensor, _USES, uses)
            if not (tensor.stop_gradient or is_trained(tensor) or records.record_of(tensor).tie):
                gradients = tensor.grad, getattr(tensor, "main_grad", None)
                mark_trained(tensor, any(g is not None and has_value(g) for g in gradients))


def uses_of(tensor: Tensor) -> tuple[int, ...]:
    """The entries of the `PipelineLayer` at which this stage uses it."""
    return getattr(tensor, _USES, ())


def is_trained(tensor: Tensor) -> bool:
    return getattr(tensor, _IS_TRAINED, False)


def mark_trained(tensor: Tensor, is_so: bool) -> None:
    setattr(tensor, _IS_TRAINED, is_so)
