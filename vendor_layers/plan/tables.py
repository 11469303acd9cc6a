"""A tied head that is a plain matmul would take this rank's rows for the whole vocabulary."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import paddle
from paddle import Tensor, nn

from vendor_layers.errors import UsageError
from vendor_layers.paddle_internals.interception import intercepted
from vendor_layers.paddle_internals.storage import has_value
from vendor_layers.paddle_internals.tracing import building_graph

_PRODUCTS = (
    *((paddle, name) for name in ("matmul", "mm", "einsum")),
    *((Tensor, name) for name in ("matmul", "mm", "__matmul__")),
    (nn.functional, "linear"),
)


class TableWatch:
    """Refuses such a product during the model's first forward."""

    def __init__(self, embeddings: dict[str, nn.Layer]) -> None:
        self._embeddings = embeddings
        self._watching: ExitStack | None = None

    def attach(self, model: nn.Layer) -> None:
        model.register_forward_pre_hook(self.begin)
        model.register_forward_post_hook(self.end)

    def begin(self, *_: object) -> None:
        if self._embeddings and self._watching is None and not building_graph():
            self._watching = ExitStack()
            for owner, name in _PRODUCTS:
                self._watching.enter_context(intercepted(owner, name, self._checked))

    def end(self, *_: object) -> None:
        self._stop()
        self._embeddings = {}

    def _stop(self) -> None:
        if self._watching is not None:
            self._watching.close()
        self._watching = None

    def _checked(self, product: Any, *args: Any, **kwargs: Any) -> Any:
        operands = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and has_value(x)]
        places = {x.data_ptr() for x in operands if x.is_dense()}  # a transpose has the same
        for name, layer in self._embeddings.items():
            if 0 not in layer.weight.shape and layer.weight.data_ptr() in places:
                self._stop()
                raise UsageError(
                    f"The model computes with {name}.weight itself, which the plan has split. For "
                    "a tied head, use mpu.parallel_matmul(x, weight, tensor_parallel_output=False) "
                    f"or give its layer the style 'head'. Or leave {name} out of the plan."
                )
        return product(*args, **kwargs)
