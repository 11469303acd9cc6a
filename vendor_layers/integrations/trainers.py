"""Mends PaddleNLP's trainers."""

from __future__ import annotations

from typing import Any

import paddle

from vendor_layers.errors import UsageError
from vendor_layers.integrations.common import Function
from vendor_layers.integrations.families import family_of
from vendor_layers.patching.wrappers import around


@around
def degrees_wrapper(wrap_model: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps `Trainer._wrap_model`. The trainer cuts the sequences, whatever the model expects."""
    config = getattr(trainer.model, "config", None)
    for option in ("sep_parallel_degree", "context_parallel_degree") if family_of(config) else ():
        asked, built = (max(getattr(each, option), 1) for each in (trainer.args, config))
        if asked != built:
            raise UsageError(
                f"The training arguments have {option}={asked}, but the model's config has "
                f"{built}, so its attention would miss tokens. Set it in the config too."
            )
    return wrap_model(trainer, *args, **kwargs)


@around
def reference_model_wrapper(wrap: Function, trainer: Any, model: Any) -> Any:
    """The preference trainers hand their reference model to fleet, even if none was started."""
    args = trainer.args
    if args.use_hybrid_parallel:
        return wrap(trainer, model)
    trainer.amp_dtype = "float16" if args.fp16 else "bfloat16"
    if args.fp16 or args.bf16:
        paddle.amp.decorate(model, level=args.fp16_opt_level, dtype=trainer.amp_dtype)
    return model
