"""What our own backends use besides `backend`, `comm`, `ops`, `tensors` and `errors`."""

from vendor_layers.backend import Backend
from vendor_layers.codes import NF4_LEVELS
from vendor_layers.comm.calls import CALL_BYTES, agree, death, readable, stall
from vendor_layers.comm.rendezvous import exchange
from vendor_layers.layers import PORTABLE as PORTABLE_LAYERS
from vendor_layers.layers.dummies import dummy, unavailable
from vendor_layers.layers.foreign import guarded
from vendor_layers.layout import even_sizes
from vendor_layers.lazy import showing_the_cause
from vendor_layers.mesh.axes import TENSOR, current_mesh
from vendor_layers.ops.masks import causal_visibility
from vendor_layers.ops.rotary import rotate
from vendor_layers.resolver import get_env_device, resolve
from vendor_layers.settings import flag, timeout, word

__all__ = [
    "CALL_BYTES",
    "NF4_LEVELS",
    "PORTABLE_LAYERS",
    "active_backend",
    "agree",
    "causal_visibility",
    "death",
    "dummy",
    "even_sizes",
    "exchange",
    "flag",
    "get_env_device",
    "guarded",
    "readable",
    "rotate",
    "showing_the_cause",
    "stall",
    "tensor_degree",
    "timeout",
    "unavailable",
    "word",
]


def active_backend() -> Backend:
    """The backend that serves the current device."""
    return resolve().backend


def tensor_degree() -> int:
    """The size of the mesh's tensor axis."""
    return current_mesh().size(TENSOR)
