"""Packed documents for the families of PaddleNLP that take no `attn_mask_startend_row_indices`.

`Trainer` drops a column that a model does not name, and so do these families' pipelines. The
documents of a row would then see each other.
"""

from __future__ import annotations

import inspect
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers.backend import Refusal
from vendor_layers.errors import UnsupportedError
from vendor_layers.integrations import row_indices
from vendor_layers.integrations.common import Function, fall_back
from vendor_layers.integrations.families import family_of
from vendor_layers.patching.wrappers import around

_ROW_INDICES = "attn_mask_startend_row_indices"
# No mask keeps their documents apart: they take none that has rows, or mix tokens in other layers.
_CANNOT_PACK = ("chatglm", "jamba", "opt", "yuan")


def _as_mask(config: Any, indices: Tensor, inputs: dict[str, Any]) -> Tensor:
    if config.model_type in _CANNOT_PACK:
        raise UnsupportedError(
            f"PaddleNLP's {config.model_type} cannot keep packed documents apart. Give each "
            f"document a row of its own, and leave out {_ROW_INDICES}."
        )
    reason = f"PaddleNLP's {config.model_type} takes packed documents only as a dense mask"
    fall_back("packed_attention", Refusal(reason))
    tokens = next(x for n in ("input_ids", "inputs_embeds") if (x := inputs.get(n)) is not None)
    return row_indices.causal_mask(indices, *tokens.shape[:2])


def model_wrapper(forward: Function) -> Function:
    """Wraps a causal model's `forward`. As in Llama, the indices take the place of any mask."""
    signature = inspect.signature(forward)

    def with_indices(original: Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (indices := kwargs.pop(_ROW_INDICES, None)) is None:
            return original(model, *args, **kwargs)
        bound = signature.bind(model, *args, **kwargs)
        bound.arguments["attention_mask"] = _as_mask(model.config, indices, bound.arguments)
        return original(*bound.args, **bound.kwargs)

    patched = around(with_indices)(forward)
    added = inspect.Parameter(_ROW_INDICES, inspect.Parameter.KEYWORD_ONLY, default=None)
    parameters = sorted([*signature.parameters.values(), added], key=lambda x: x.kind)
    patched.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return patched


@around
def pipeline_step_wrapper(
    step: Function, trainer: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    """Unless a pipeline sorts its own inputs, its first stage takes the second one for a mask."""
    config = getattr(trainer.model, "config", None)
    if config and family_of(config) and not hasattr(trainer.model, "_prepare_pipeline_inputs_func"):
        inputs = dict(inputs)
        if (indices := inputs.pop(_ROW_INDICES, None)) is not None:
            inputs["attention_mask"] = _as_mask(config, indices, inputs)
        elif "position_ids" in inputs and "attention_mask" not in inputs:
            inputs["attention_mask"] = paddle.ones(inputs["input_ids"].shape, "bool")
    return step(trainer, model, inputs, *args, **kwargs)
