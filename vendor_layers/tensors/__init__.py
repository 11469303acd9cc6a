"""What a backend needs in order to wrap a kernel: a safe base for gradients, casts and views."""

from vendor_layers.tensors.disposal import is_disposable
from vendor_layers.tensors.dtypes import cast, dtype_name, widened
from vendor_layers.tensors.function import Function, Mapping, Saved
from vendor_layers.tensors.rematerialize import offer_recipe
from vendor_layers.tensors.views import contiguous, view

__all__ = [
    "Function",
    "Mapping",
    "Saved",
    "cast",
    "contiguous",
    "dtype_name",
    "is_disposable",
    "offer_recipe",
    "view",
    "widened",
]
