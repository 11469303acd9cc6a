"""Keeps what a linear layer has decided about its product from one call to the next."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor, nn

from vendor_layers.core.precision import current_precision
from vendor_layers.mesh import collectives
from vendor_layers.mesh.records import ENCODING
from vendor_layers.paddle_internals.amp import autocast_dtype
from vendor_layers.paddle_internals.autograd import is_recording
from vendor_layers.parallel.tensor.linear import LocalLinear
from vendor_layers.resolver import origins
from vendor_layers.resolver.dispatcher import Dispatcher
from vendor_layers.tensors.dtypes import cast

Product = LocalLinear | Callable[[Tensor, Tensor, Any], Tensor]


class Binding:
    """One layer's product. Its dtypes, weight form and fusion are settled until one changes."""

    _bound: tuple[Any, Any] = None, None

    def __reduce__(self) -> tuple[Any, ...]:
        return Binding, ()  # a copy of the layer decides for itself

    def run(
        self,
        bind: Callable[..., Product],
        dispatcher: Dispatcher,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        layer: nn.Layer | None = None,
        **options: Any,
    ) -> Tensor:
        """Apply what `bind` returns for these arguments. A fallback in backward names `layer`."""
        is_recorded, precision = is_recording(), current_precision()
        # All that `bind` may read.
        facts = paddle.in_dynamic_mode() and (
            (bind, options, dispatcher, dispatcher.closings, is_recorded, precision),
            (x.shape, x.dtype, x.stop_gradient, x.is_dense(), bias is None or bias.is_dense()),
            (weight.shape, weight.dtype, weight.stop_gradient, weight.is_dense()),
            (getattr(weight, ENCODING, None), dispatcher.device == "cpu" or autocast_dtype()),
        )
        known, product = self._bound
        if facts != known:
            product = bind(dispatcher, x, weight, bias, **options)
            if isinstance(product, LocalLinear) and layer is not None and is_recorded:
                product.layer_name = origins.name_of(layer)
            self._bound = facts, product
        if not isinstance(product, LocalLinear):
            return product(x, weight, bias)
        if product.casts:
            x, weight, bias = (
                tensor if dtype is None else cast(tensor, dtype)
                for tensor, dtype in zip((x, weight, bias), product.casts, strict=True)
            )
        if not (is_recorded or product.rounds) and len(product.input_shape) == 2:
            out = product.product(x, weight, bias)[0]  # decoding is bound by the number of calls
        else:
            call = object.__new__(type(product))  # a `Function` serves for one call
            call.__dict__ = product.__dict__.copy()
            if call.checks_order:
                collectives.check_order(call, call.matmuls.comm)
            out = call(x, weight, bias)
        return out if product.output_dtype is None else out.astype(product.output_dtype)
