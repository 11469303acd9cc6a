"""Any declared operation: its values, with and without gradients, and every gradient."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle

from vendor_layers import ops
from vendor_layers.tensors.kinds import dtype_name
from vendor_layers.testing.kit.trial import Trial


def _is_floating(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _as_tuple(outputs: Any) -> tuple[Any, ...]:
    return tuple(outputs) if isinstance(outputs, tuple | list) else (outputs,)


def check_operation(trial: Trial) -> None:
    operation = ops.declarations()[trial.subject]
    trial.tolerance = operation.tolerances[trial.dtype]
    sample = operation.sample(trial.variant, trial.values)
    wide = "float64" if trial.dtype == "float64" else "float32"
    arguments = dict(sample.arguments)
    for name, value in sample.arguments.items():
        if _is_floating(value):
            dtype = wide if name in sample.wide else trial.dtype
            arguments[name] = trial.tensor(value, name not in sample.constant, dtype)
        elif isinstance(value, np.ndarray):
            arguments[name] = paddle.to_tensor(value)
    results, gradients = operation.reference(**sample.arguments)
    expected = _as_tuple(results)

    def run(how: str) -> tuple[Any, ...]:
        outputs = _as_tuple(operation.function(**arguments))
        for place, (out, wanted) in enumerate(zip(outputs, expected, strict=True)):
            dtype = wide if place in operation.statistics else trial.dtype
            what = f"output {place}{how}" if len(expected) > 1 else f"output{how}"
            trial.compare(
                what, out, wanted, dtype=dtype if _is_floating(wanted) else wanted.dtype.name
            )
        return outputs

    with paddle.no_grad():
        run(" without gradients")
    outputs = run("")
    places = [
        n for n, y in enumerate(expected) if _is_floating(y) and n not in operation.statistics
    ]
    grads = [trial.values(*expected[place].shape) for place in places]
    live = [outputs[place] for place in places]
    if [list(out.shape) for out in live] == [list(grad.shape) for grad in grads]:
        pairs = zip(grads, live, strict=True)
        paddle.autograd.backward(live, [trial.tensor(g).astype(out.dtype) for g, out in pairs])
    inputs = [arguments[name] for name, value in sample.arguments.items() if _is_floating(value)]
    for index, (x, wanted) in enumerate(zip(inputs, gradients(*grads), strict=False)):
        if not x.stop_gradient:
            trial.compare(f"gradient of input {index}", x.grad, wanted, dtype=dtype_name(x.dtype))
    if expected[0].size:
        trial.expect(trial.subject)
