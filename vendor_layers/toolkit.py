"""What our own backends use besides `backend`, `comm`, `ops`, `tensors` and `errors`."""

from vendor_layers.backend import Backend
from vendor_layers.comm.calls import CALL_BYTES, agree, rank_died, rank_stalled, readable
from vendor_layers.comm.mailboxes import exchange
from vendor_layers.core.layout import even_sizes
from vendor_layers.core.lazy import showing_the_cause
from vendor_layers.core.precision import current_precision
from vendor_layers.core.quant_formats import NF4_LEVELS
from vendor_layers.core.settings import env_lower, flag, timeout
from vendor_layers.layers import PORTABLE as PORTABLE_LAYERS
from vendor_layers.layers.placeholders import dummy, unavailable
from vendor_layers.layers.vendor_class import guarded
from vendor_layers.mesh.axes import TENSOR, current_mesh
from vendor_layers.ops.attention.masks import causal_visibility
from vendor_layers.ops.rotary import rotate
from vendor_layers.resolver import get_env_device, resolve

__all__ = [
    "CALL_BYTES",
    "NF4_LEVELS",
    "PORTABLE_LAYERS",
    "active_backend",
    "agree",
    "causal_visibility",
    "current_precision",
    "dummy",
    "env_lower",
    "even_sizes",
    "exchange",
    "flag",
    "get_env_device",
    "guarded",
    "rank_died",
    "rank_stalled",
    "readable",
    "rotate",
    "showing_the_cause",
    "tensor_degree",
    "timeout",
    "unavailable",
]


def active_backend() -> Backend:
    """The backend that serves the current device."""
    return resolve().backend


def tensor_degree() -> int:
    """The size of the mesh's tensor axis."""
    return current_mesh().size(TENSOR)
