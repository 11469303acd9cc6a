"""Repairs what PaddleFormers' `Trainer` assumes about its optimizer."""

from __future__ import annotations

import functools
import importlib
from pathlib import Path
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers.errors import UnsupportedError
from vendor_layers.integrations.common import Function, overridden
from vendor_layers.integrations.formers.families import family_of
from vendor_layers.paddle_internals import optimizers, sharded_optimizers
from vendor_layers.patching.wrappers import around


def _log_norm(logs: dict[str, Any], squared_norm: Tensor) -> None:
    logs["global_norm"] = squared_norm.item() ** 0.5


@around
def distributed_optimizer_wrapper(wrap: Function, trainer: Any, optimizer: Any) -> Any:
    """To log the norm, it looks for the clip in the wrapper that only master gradients add.

    It then hooks into fleet's own norm, in whose place ours may run.
    """
    limit = trainer.args.max_grad_norm if optimizers.clips(optimizer) else 0  # the user's own
    with (
        overridden(trainer, "optimizer", sharded_optimizers.as_wrapped(optimizer)),
        overridden(trainer.args, "max_grad_norm", limit),
    ):
        distributed = wrap(trainer, optimizer)
    if limit > 0:
        report = functools.partial(_log_norm, trainer.global_training_logs)
        sharded_optimizers.installed_clip(distributed).report_squared_norm = report
    return distributed


@around
def scaler_wrapper(prepare: Function, trainer: Any, *args: Any, **kwargs: Any) -> None:
    """On the CPU, `host.mixed_precision_wrapper` turns float16 off and makes no scaler."""
    prepare(trainer, *args, **kwargs)
    trainer.do_grad_scaling = trainer.args.fp16


@around
def optimizer_shards_wrapper(
    into_shards: Function, args: Any, model: Any, state_dict: Any, **kwargs: Any
) -> Any:
    """Saving a unified checkpoint under tensor parallel fails if no rank has master weights."""
    if kwargs.get("is_master_weights"):
        utils = importlib.import_module("paddleformers.trainer.unified_checkpoint.utils")
        if not utils.reduce_master_weights_status(state_dict is not None):
            return None
    return into_shards(args, model, state_dict, **kwargs)


@around
def resumed_optimizer_wrapper(load: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """In bfloat16, resuming asks for an inner optimizer, which sharding stage 2 does not have."""
    with sharded_optimizers.with_inner_attribute(trainer.optimizer):
        return load(trainer, *args, **kwargs)


@around
def model_wrapper(wrap: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """`Trainer` would hand each rank a part of every sequence, and nothing would join them."""
    config: Any = getattr(trainer.model, "config", None)
    for option in ("sep_parallel_size", "context_parallel_size") if family_of(config) else ():
        if getattr(trainer.args, option) > 1 and not trainer.args.enable_auto_parallel:
            raise UnsupportedError(
                f"With {option}, the tokens of PaddleFormers' {config.model_type} would attend "
                "only to those on their own rank. Use tensor_model_parallel_size with "
                "sequence_parallel instead."
            )
    return wrap(trainer, *args, **kwargs)


@around
def split_optimizer_wrapper(save: Function, handler: Any, *args: Any, **kwargs: Any) -> Any:
    """Unless it gathers the pieces of `split_param`, a unified checkpoint cannot be resumed."""
    given = handler.args.unified_checkpoint_config or []
    options = given if "ignore_merge_optimizer" in given else [*given, "gather_split_param"]
    with overridden(handler.args, "unified_checkpoint_config", options):
        return save(handler, *args, **kwargs)


@around
def one_rank_wrapper(method: Function, *args: Any, **kwargs: Any) -> Any:
    """Wraps the methods that need fleet, which the arguments start only for several ranks."""
    if paddle.distributed.get_world_size() == 1:
        paddle.distributed.fleet.init(is_collective=True)
    return method(*args, **kwargs)


@around
def sequence_sum_wrapper(original: Function, *args: Any, **kwargs: Any) -> None:
    """Wraps the callback that sums gradients under sequence parallel, and leaves it out.

    The step sums them anyway. Under sharding it has done so by now, and this would double them.
    """


@around
def checkpoint_wrapper(save: Function, trainer: Any, *args: Any, **kwargs: Any) -> None:
    """All ranks must write a flex checkpoint's optimizer, and only the first replica's would."""
    save(trainer, *args, **kwargs)
    given = trainer.args
    if given.save_checkpoint_format != "flex_checkpoint" or not given.use_hybrid_parallel:
        return
    is_skipped = given.ignore_save_lr_and_optim or given.enable_zero_cost_checkpoint
    if trainer.dp_group.rank > 0 and not (is_skipped or given.use_expert_parallel):
        folder = Path(given.output_dir, f"checkpoint-{trainer.state.global_step}")
        trainer._save_flex_optimizer_state(str(folder))  # noqa: SLF001
