"""What a layer may change in forward: its buffers, and statistics held as frozen parameters."""

from __future__ import annotations

from paddle import Tensor, nn

from vendor_layers.paddle_internals.storage import has_value

State = dict[tuple[str, str], Tensor]  # by table and name


def state_of(layer: nn.Layer) -> State:
    tables = vars(layer)
    found = {("_buffers", name): x for name, x in tables["_buffers"].items() if x is not None}
    for name, x in dict.items(tables["_parameters"]):
        if x is not None and x.stop_gradient and x.ndim <= 1 and not vars(x).get("is_distributed"):
            found["_parameters", name] = x
    return {key: x for key, x in found.items() if x.stop_gradient and x.is_dense() and has_value(x)}


def put_state(layer: nn.Layer, state: State) -> None:
    """The layer holds these tensors from now on. Those that it held stay as they are."""
    for (table, name), x in state.items():
        vars(layer)[table][name] = x
