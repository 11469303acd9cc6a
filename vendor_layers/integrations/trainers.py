"""Mends PaddleNLP's trainers."""

from __future__ import annotations

from typing import Any

import paddle

from vendor_layers.integrations.common import Function
from vendor_layers.patching.wrappers import around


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
