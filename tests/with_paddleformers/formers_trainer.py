"""Runs a recipe through PaddleFormers' `Trainer`, and compares it with one plain rank."""

import math
import sys
from unittest import mock

import formers_models as tiny
import formers_recipes as recipes
import numpy as np
import paddle
import pytest
from paddle.distributed import parallel_helper
from paddleformers.cli.train.dpo.dpo_argument import DPOConfig
from paddleformers.cli.train.dpo.dpo_trainer import DPOTrainer
from paddleformers.trainer import Trainer, TrainerCallback, TrainingArguments, set_seed
from paddleformers.transformers.configuration_utils import LlmMetaConfig
from paddleformers.transformers.model_utils import dtype_guard

import vendor_layers as vl


def on_ranks(count, *devices):
    """Runs a test on these columns of the table, or on all of them."""

    def mark(test):
        for device in reversed(devices or recipes.DEVICES):
            launch = recipes.DEVICES[device]
            test = pytest.mark.ranks(count, initialize=False, retrofit=True, **launch)(test)
        return pytest.mark.needs(folder=recipes.folder)(test)

    return mark


class Logs(TrainerCallback, list):
    def on_log(self, args, state, control, logs, **_):
        self.extend([logs] * ("loss" in logs))


def arguments_for(folder, given):
    """As in a new process: the arguments start fleet only if nothing has started it before."""
    if paddle.distributed.get_world_size() > 1:
        vl.mpu.destroy_model_parallel()
    asks = parallel_helper._is_parallel_ctx_initialized

    def has_started():
        return asks() and "training_args" not in sys._getframe(1).f_code.co_filename

    splits = math.prod(
        given.get(f"{axis}_model_parallel_size", 1) for axis in ("tensor", "pipeline")
    )
    replicas = paddle.distributed.get_world_size() // splits
    common = {
        "device": paddle.get_device().partition(":")[0],
        "per_device_train_batch_size": 2 // replicas,  # each step sees every row
        "gradient_accumulation_steps": 2,
        "max_steps": recipes.STEPS,
        "learning_rate": recipes.RATE,
        "lr_scheduler_type": "constant",
        "adam_epsilon": recipes.EPSILON,
        "weight_decay": 0.0,
        "max_grad_norm": recipes.CLIP,
        "amp_master_grad": False,
        "sharding": "",
        "split_param": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "remove_unused_columns": False,
        "disable_tqdm": True,
        "report_to": "none",
    }
    with mock.patch.object(parallel_helper, "_is_parallel_ctx_initialized", has_started):
        return TrainingArguments(str(folder), **common | given)


def built(recipe, arguments, **options):
    config = tiny.configure(recipe.family)
    LlmMetaConfig.set_llm_config(config, arguments)
    for option, value in (recipe.config | options).items():
        setattr(config, option, value)
    with dtype_guard("bfloat16" if arguments.bf16 else "float16" if arguments.fp16 else "float32"):
        return tiny.class_of(recipe.family, arguments.pipeline_model_parallel_size > 1)(config)


def trainer_for(recipe, folder, given, is_filled=True):
    arguments = arguments_for(folder, given)
    degree = max(arguments.tensor_model_parallel_size, 1)
    set_seed(0)
    preferences = DPOConfig(beta=recipes.BETA) if recipe.data == "preferences" else None

    def model():
        made = built(recipe, arguments, **{"dpo_config": preferences} if preferences else {})
        made = tiny.adapted(made) if recipe.lora else made
        return tiny.fill(recipe.family, made, degree) if is_filled else made

    data = {"train_dataset": tiny.rows(recipe.data, recipe.dense), "data_collator": tiny.collate}
    if preferences:
        return DPOTrainer(
            model(), ref_model=model(), dpo_config=preferences, args=arguments, **data
        )
    return Trainer(model(), args=arguments, **data)


def train(recipe, folder):
    given, logs = recipe.arguments, Logs()
    if recipe.resumed is not None:
        given = given | {"save_strategy": "steps", "save_steps": 2, "max_steps": 2}
    with paddle.utils.unique_name.guard():
        trainer = trainer_for(recipe, folder, given)
        trainer.add_callback(logs)
        trainer.train()
    if recipe.resumed is not None:
        if paddle.distributed.get_world_size() > 1:
            paddle.distributed.barrier()
        with paddle.utils.unique_name.guard():
            trainer = trainer_for(recipe, folder, recipe.arguments | recipe.resumed, False)
            trainer.add_callback(logs)
            trainer.train(str(folder / "checkpoint-2"))
    return trainer, logs


def assert_updates(recipe, found, degree, tolerance, rounding=0.0):
    """Each tensor has moved as on the plain rank, to within a share of that movement.

    `rounding` is the largest relative error of storing a weight in the model's dtype.
    """
    wanted = recipes.plain()[recipe.problem][2]
    errors, moves = {}, {}
    for name, values in found.items():
        end = tiny.share(recipe.family, name, wanted[name], degree)
        errors[name] = np.linalg.norm(np.maximum(abs(values - end) - rounding * abs(end), 0))
        moves[name] = np.linalg.norm(end - tiny.start(recipe.family, name, end.shape, degree))
    floor = 0.1 * max(moves.values())
    wrong = {
        n: e / moves[n] for n, e in errors.items() if not e <= tolerance * max(moves[n], floor)
    }
    assert floor > 0 and not wrong, wrong


def assert_like_one_plain_rank(recipe, trainer, logs):
    is_narrow = trainer.args.bf16 or trainer.args.fp16
    losses, norms, _ = recipes.plain()[recipe.problem]
    assert [entry["loss"] for entry in logs] == pytest.approx(
        losses, rel=0.02 if is_narrow else 1e-4
    )
    if trainer.args.use_hybrid_parallel and recipe.arguments.get("sharding", "") <= "stage1":
        found = [entry["global_norm"] for entry in logs]
        assert found == pytest.approx(norms, rel=0.05 if is_narrow else 1e-3)
    getattr(trainer.model_wrapped, "get_all_parameters", lambda: None)()
    found = {name: tiny.values(tensor) for name, tensor in tiny.named(trainer.model).items()}
    degree = max(trainer.args.tensor_model_parallel_size, 1)
    assert_updates(recipe, found, degree, *((0.05, 2**-8) if is_narrow else (1e-3,)))
