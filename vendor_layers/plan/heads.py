"""The style `Head` replaces a tied layer's `forward`, so it first tries what that computes."""

from __future__ import annotations

import copy

import numpy as np
import paddle
from paddle import nn

from vendor_layers.errors import UsageError
from vendor_layers.paddle_internals.amp import without_autocast
from vendor_layers.paddle_internals.parameters import set_parameter_table

_FEW_TOKENS = 5
_REMEDY = (
    "Head makes it x @ weight.T + bias. Move anything else into the layer around it, or call "
    "mpu.parallel_matmul in its forward and leave it out of the plan."
)


def require_plain_product(layer: nn.Layer) -> None:
    kind = type(layer).__name__
    if "forward" in vars(layer) or layer.weight.ndim != 2:
        raise UsageError(f"This {kind} has a replaced forward, or no matrix as weight. {_REMEDY}")
    try:
        is_plain = _is_plain_product(layer, _FEW_TOKENS)
    except Exception:  # its code may name the size of the vocabulary
        try:
            is_plain = _is_plain_product(layer, layer.weight.shape[0])
        except Exception as error:
            raise UsageError(f"{kind}.forward(x) fails with {error!r}. {_REMEDY}") from error
    if not is_plain:
        raise UsageError(f"{kind}.forward computes more than a product by its weight. {_REMEDY}")


def _is_plain_product(layer: nn.Layer, tokens: int) -> bool:
    """On a stand-in, since the weight may be lazy. Large logits show a cap or a clip."""
    draw, width = np.random.default_rng(0).standard_normal, layer.weight.shape[1]
    x, arrays = 100 * draw((2, 3, width)), {"weight": draw((tokens, width))}
    if getattr(layer, "bias", None) is not None:
        arrays["bias"] = 100 * draw(tokens)
    expected = x @ arrays["weight"].T + arrays.get("bias", 0)
    dtype = "float64" if layer.weight.dtype == paddle.float64 else "float32"
    tensors = {key: paddle.to_tensor(array, dtype) for key, array in arrays.items()}
    tensors["weight"].stop_gradient = False  # alone, so that the output shows if it is detached
    stand_in = copy.copy(layer)
    set_parameter_table(stand_in, {"bias": None} | tensors)
    for stand_in.training in (False, True):
        with paddle.enable_grad(), without_autocast():
            out = stand_in.forward(paddle.to_tensor(x, dtype))
        if out.stop_gradient or tuple(out.shape) != expected.shape:
            return False
        if not np.abs(out.astype(dtype).numpy() - expected).max() <= 2e-3 * np.abs(expected).max():
            return False
    return True
