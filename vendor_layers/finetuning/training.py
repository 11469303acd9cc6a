"""The training loop, which every rank runs."""

from __future__ import annotations

import functools
import math
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import paddle
from paddle.distributed import sharding
from tqdm import tqdm

from vendor_layers import checkpoint, lora, mpu, offload
from vendor_layers.checkpoint.formats.files import os_errors, sync
from vendor_layers.checkpoint.live import loading, saving
from vendor_layers.checkpoint.live.coordinator import Coordinator
from vendor_layers.checkpoint.offline.adapter_merging import export_of_adapter
from vendor_layers.checkpoint.offline.exporting import ExportOptions
from vendor_layers.checkpoint.rescuing.guard import Rescue
from vendor_layers.errors import UsageError
from vendor_layers.finetuning import losses, packing, trainable
from vendor_layers.finetuning.job import Request, say
from vendor_layers.finetuning.output import ADAPTER, MERGED, Output, remove
from vendor_layers.finetuning.packing import Batch, Rows
from vendor_layers.finetuning.recipe import Execution

_LEAST_SECONDS_BETWEEN_SAVES = 60.0
_TRAINING_TO_SAVING = 20  # a ratio of times, for checkpoints that are slow to write
_SECONDS_BETWEEN_LINES = {True: 0.2, False: 10.0}  # on a terminal, and in a log


def start_mesh(execution: Execution) -> None:
    """On one rank too, since a vendor's layers may need fleet's groups."""
    mpu.initialize_model_parallel(
        execution.tensor,
        execution.pipeline_parallel,
        context_parallel_size=execution.context_parallel,
        expert_parallel_size=execution.expert_parallel,
        tp_y=execution.tp_y,
    )


class _Progress:
    def __init__(self, steps: int, is_shown: bool, is_terminal: bool) -> None:
        self._steps, self._is_shown, self._is_terminal = steps, is_shown, is_terminal
        self._shown_at, self._open_line = -math.inf, ""
        self._taken, self._tokens, self._seconds = 0, 0, 0.0

    def say(self, text: str) -> None:
        if self._is_shown:
            say("\n" * bool(self._open_line) + text)
            self._open_line = ""

    def add(self, step: int, loss: float, tokens: int, seconds: float) -> None:
        self._taken += 1
        self._tokens += tokens
        self._seconds += seconds
        is_due = time.monotonic() - self._shown_at >= _SECONDS_BETWEEN_LINES[self._is_terminal]
        if not (self._is_shown and (is_due or step == self._steps)):
            return
        self._shown_at = time.monotonic()
        left = tqdm.format_interval(self._seconds / self._taken * (self._steps - step))
        rate = self._tokens / self._seconds
        line = f"Step {step}/{self._steps}: loss {loss:.4f}, {rate:,.0f} tokens/s, {left} left"
        if self._is_terminal:
            print(f"\r{line:<{len(self._open_line)}}", end="", file=sys.stderr, flush=True)
            self._open_line = line
        else:
            say(line)


class Training:
    """One run on the current mesh, from its checkpoint if it has one."""

    def __init__(self, request: Request) -> None:
        self._request, self._recipe, self._execution = request, request.recipe, request.execution
        self._output, self._ranks = Output(Path(request.out)), Coordinator()
        self._rows = Rows(self._output.rows, packing.TRAINING)
        self._held_out = Rows(self._output.rows, packing.HELD_OUT)
        self._steps = self._recipe.total_steps(len(self._rows))
        self._progress = _Progress(self._steps, self._ranks.rank == 0, request.is_terminal)
        mpu.model_parallel_manual_seed(self._recipe.seed)
        self._model = trainable.build(request)
        self._trained = functools.partial(trainable.trained_tensors, self._model)
        parameters = [local.tensor for local in self._trained()]
        matrices = {parameter.name for parameter in parameters if parameter.ndim > 1}
        self._optimizer = paddle.optimizer.AdamW(
            self._recipe.rate_at(1, self._steps),
            parameters=parameters,
            weight_decay=float(self._recipe.weight_decay),
            apply_decay_param_fun=matrices.__contains__,
        )
        if level := self._execution.sharding:
            # The loop calls the model's own methods, so it has no use for the wrapper.
            _, self._optimizer, _ = sharding.group_sharded_parallel(
                self._model, self._optimizer, level
            )
        if self._execution.offload_optimizer:
            offload.optimizer_state(self._optimizer)
        if self._execution.offload_activations:
            offload.activations(self._model.model.layers)
        # An overlap holds a copy of every gradient, which would undo much of what sharding saves.
        self._reducer = mpu.GradientReducer(self._model, overlap=not level)
        self._next_save = time.monotonic() + _LEAST_SECONDS_BETWEEN_SAVES

    def run(self, must_stop: Callable[[], bool] = bool) -> bool:
        """False if it has saved and stopped early, because `must_stop()` on some rank."""
        self._try_the_adapter()
        first = self._start() + 1
        with Rescue(self._output.checkpoint, self._model, self._trained, self._optimizer) as rescue:
            if not self._train(first, rescue, must_stop):
                return False
        self._progress.say("Writing the result.")
        if not self._recipe.full:
            self._save_adapter()
        if not self._execution.no_merge:
            merged, like = self._output.result / MERGED, self._request.model
            # Stored tensors that the load has passed over are copied, and not refused now.
            shows = self._request.is_terminal
            checkpoint.export(merged, self._model, like, strict=False, progress=shows)
        return True

    def _train(self, first: int, rescue: Rescue, must_stop: Callable[[], bool]) -> bool:
        execution = self._execution
        for step in range(first, self._steps + 1):
            self._finish(self._take(step, rescue))
            states = self._ranks.together(
                "the end of a step", lambda: (must_stop(), time.monotonic() > self._next_save)
            )
            stops, is_late = map(any, zip(*states, strict=True))
            is_due = _is_due(step, execution.save_every) if execution.save_every else is_late
            if stops or is_due or step == self._steps:
                self._save(step)
            if stops:
                self._progress.say(f"Saved step {step}. The same command resumes from there.")
                return False
        return True

    def _finish(self, entry: dict[str, Any]) -> None:
        step = entry["step"]
        is_due = step == self._steps or _is_due(step, self._execution.evaluate_every)
        self._log(entry | self._evaluate(step) if is_due else entry)

    def _on_first_rank(self, activity: str, action: Callable[[], object]) -> None:
        def act() -> None:
            with os_errors(f"write to {self._output.work}"):
                action()

        self._ranks.on_first_rank(activity, act)

    def _save_adapter(self) -> None:
        path, base_model = self._output.result / ADAPTER, self._request.base_model
        lora.save(path, self._model, base_model=base_model, task_type="CAUSAL_LM")

    def _try_the_adapter(self) -> None:
        """If it cannot be saved or merged, that is found now and not after the training."""
        if self._recipe.full:
            return
        self._save_adapter()
        path, options = self._output.result / ADAPTER, ExportOptions(Path(self._request.model))
        if not self._execution.no_merge:
            self._on_first_rank("the trial merge", lambda: export_of_adapter(path, options))
        self._on_first_rank("the end of the trial", lambda: remove(path))

    def _start(self) -> int:
        """Returns the number of steps that were taken before."""
        output, own = (
            self._output,
            {t.name: math.prod(t.shard.layout.shape) for t in self._trained()},
        )
        stages = self._ranks.together("the count of the weights", lambda: own)
        count = sum({name: size for stage in stages for name, size in stage.items()}.values())
        self._progress.say(f"Training {count:,} weights on {self._ranks.size} rank(s).")
        if not output.can_resume:
            self._on_first_rank("the start of the log", lambda: output.losses.write_text(""))
            if self._held_out:
                self._log({"step": 0} | self._evaluate(0))
            return 0
        saved = loading.load(output.checkpoint, loading.LoadRequest(self._trained, self._optimizer))
        # A rescue has the step's entry, since the rank may have died before that was logged.
        is_rescued = isinstance(saved, dict)
        step = saved["step"] if is_rescued else saved
        self._on_first_rank(
            "the return to a step", lambda: losses.forget_after(output.losses, step - is_rescued)
        )
        self._progress.say(f"Resuming after step {step}.")
        if is_rescued:
            self._finish(saved)
        return step

    def _micro_batches(self, source: Rows, rows: Sequence[int]) -> list[Batch]:
        place = mpu.get_data_parallel_rank(), mpu.get_data_parallel_world_size()
        least_width = mpu.get_attention_group().nranks
        return source.micro_batches(rows, self._execution.accumulation, *place, least_width)

    def _take(self, step: int, rescue: Rescue) -> dict[str, Any]:
        began, rows = time.monotonic(), self._rows.of_step(step, self._recipe)
        rate, tokens = self._recipe.rate_at(step, self._steps), sum(self._rows.sizes(rows))
        self._optimizer.set_lr(rate)
        loss = self._model.forward_backward(self._micro_batches(self._rows, rows)).item()
        _require_finite("loss", loss, step)
        entry = {"step": step, "loss": loss, "learning_rate": rate, "tokens": tokens}
        with rescue.updating(entry):
            self._reducer.step(self._optimizer, max_norm=self._recipe.max_grad_norm or None)
            if self._reducer.grad_norm is not None:
                entry["grad_norm"] = float(self._reducer.grad_norm)
                _require_finite("gradient's norm", entry["grad_norm"], step)
        self._optimizer.clear_grad()
        self._progress.add(step, loss, tokens, time.monotonic() - began)
        return entry

    def _evaluate(self, step: int) -> dict[str, float]:
        if not self._held_out:
            return {}
        rows, size, total, count = range(len(self._held_out)), self._recipe.batch, 0.0, 0.0
        self._model.eval()
        with paddle.no_grad():
            for start in rows[::size]:
                for batch in self._micro_batches(self._held_out, rows[start : start + size]):
                    sums = self._model.loss_sum(*batch[:2], segment_ids=batch.segment_ids)
                    total, count = total + sums[0].item(), count + sums[1].item()
        self._model.train()
        # Every data rank has as many ranks that repeat its sums, so the ratio is the same.
        totals, counts = zip(
            *self._ranks.together("the held-out loss", lambda: (total, count)), strict=True
        )
        _require_finite("held-out loss", loss := sum(totals) / sum(counts), step)
        self._progress.say(
            f"Held-out loss {f'after step {step}' if step else 'before'}: {loss:.4f}"
        )
        return {"held_out_loss": loss}

    def _log(self, entry: dict[str, Any]) -> None:
        self._on_first_rank("the log", lambda: losses.append(self._output.losses, entry))

    def _save(self, step: int) -> None:
        """Only what is trained: the frozen weights are read from the model's folder again."""
        began = time.monotonic()
        self._on_first_rank("the log's sync", lambda: sync(self._output.losses))
        saving.save(self._output.checkpoint, self._trained, self._optimizer, extra=step)
        pause = _TRAINING_TO_SAVING * (time.monotonic() - began)
        self._next_save = time.monotonic() + max(_LEAST_SECONDS_BETWEEN_SAVES, pause)


def _is_due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def _require_finite(name: str, value: float, step: int) -> None:
    if not math.isfinite(value):
        remedy = "Lower --learning-rate, and add --restart." if step > 1 else "Check the weights."
        raise UsageError(f"The {name} is {value} at step {step}, so the run has stopped. {remedy}")
