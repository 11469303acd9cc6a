"""`GradientReducer`: the one place where gradients are completed across ranks."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import paddle
from paddle import Tensor, nn

from vendor_layers.errors import UsageError
from vendor_layers.mesh.records import has_reducer
from vendor_layers.paddle_internals import optimizers, parameters
from vendor_layers.paddle_internals.groups import Group
from vendor_layers.resolver import resolve
from vendor_layers.training import optimizer_patches
from vendor_layers.training.buckets import plan_buckets
from vendor_layers.training.gradient_sync import GradientSync, records_of
from vendor_layers.training.gradients import gradient_of
from vendor_layers.training.stepping import Stepper

# A model keeps its reducer at work. Its parameters cannot: Paddle never frees a cycle through one.
_at_work: weakref.WeakKeyDictionary[nn.Layer, GradientSync] = weakref.WeakKeyDictionary()


class GradientReducer:
    """Completes a model's gradients. Call `finish` or `step` after backward, on every rank.

    It sums over the tensor group the gradients of whole parameters that saw only this rank's
    tokens or heads, and of replicated key-value heads. It sums `tied` ones between the first and
    last pipeline stages, sums all over the context group, and averages all over the ranks that hold
    copies on different data. It leaves alone one marked `no_sync`. Printing it shows the plan.

    A plain `optimizer.step()` completes gradients too. A reducer adds overlap with backward, a
    fused update, and a check of the whole model's norm.

    Args:
        bucket_size: The most bytes in one all-reduce; 25 MiB by default.
        bucket_indices: Instead, the index in `model.parameters()` of each bucket's last one.
        bucket_percentages: Instead, each bucket's share of the bytes, in that same order.
        tied: This stage's copies of weights that the pipeline's other end holds too.
        overlap: On an accelerator, begin buckets during backward.
        broadcast: First copy the parameters from the first rank that holds each.
        group: The group over which marked gradients are summed, if not the mesh's tensor group.
    """

    def __init__(
        self,
        model: nn.Layer,
        *,
        bucket_size: int | None = None,
        bucket_indices: Sequence[int] | None = None,
        bucket_percentages: Sequence[float] | None = None,
        tied: Sequence[Tensor] = (),
        overlap: bool = True,
        broadcast: bool = True,
        group: Group | None = None,
    ) -> None:
        if not isinstance(model, nn.Layer):
            raise UsageError(
                f"GradientReducer takes a paddle.nn.Layer, not {type(model).__name__}."
            )
        resolve().require_training()
        self.grad_norm: float | None = None
        self._model = weakref.ref(model)
        tied = [tied] if isinstance(tied, Tensor) else tied
        self._sync = GradientSync(dict(model.named_parameters()), records_of(model), tied, group)
        self._stepper = Stepper(self._sync)
        members = self._sync.members()
        sizes = [plan.nominal_bytes for _, plan in members]
        self._buckets = plan_buckets(sizes, bucket_size, bucket_indices, bucket_percentages)
        optimizer_patches.install()
        buckets = [[members[index][0] for index in bucket] for bucket in reversed(self._buckets)]
        self._sync.take_over(buckets, overlap)
        _at_work[model] = self._sync
        if broadcast:
            self._sync.broadcast()

    def __getstate__(self) -> dict[str, Any]:
        if self._sync.planner.axes:
            raise UsageError("A GradientReducer of several ranks cannot be copied. Build another.")
        return {"parameters": dict(self._sync.parameters)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy is a new reducer of the copied parameters."""
        holder = nn.Layer()
        parameters.parameter_table(holder).update(state["parameters"])
        GradientReducer.__init__(self, holder)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """For all but the last backward of an accumulation: begin no buckets. Only saves time."""
        with self._sync.deferred():
            yield

    def finish(self) -> None:
        """Complete the gradients. One that no rank has stays None."""
        self._refuse_newcomers(lambda parameter: gradient_of(parameter) is not None)
        self._stepper.finish()

    @paddle.no_grad()
    def clip_grad_norm(self, max_norm: float) -> float:
        """Finish, and scale the gradients to a global norm of at most `max_norm`.

        Returns the norm before clipping. If that is infinite, the gradients are left alone.
        """
        return self._stepper.clip(max_norm)

    @paddle.no_grad()
    def step(self, optimizer: Any, *, max_norm: float | None = None, scaler: Any = None) -> bool:
        """Finish, unscale, clip and step. It leaves clearing the gradients to the caller.

        With several optimizers, call it for each. The gradients are finished and unscaled once.

        Args:
            max_norm: A limit on the norm of the whole model, whichever parameters the optimizer
                has. The optimizer's own `ClipGradByGlobalNorm` limits the norm of those.
            scaler: The `paddle.amp.GradScaler` that scaled the loss. It is updated too.

        Returns:
            False, on every rank, if any rank's gradient overflowed and the step was skipped.
            `grad_norm` holds the whole model's norm before clipping.
        """
        own = optimizers.parameters_of(optimizer)
        if loose := {id(p) for p in own if not has_reducer(p) and not p.stop_gradient}:
            self._refuse_newcomers(lambda parameter: id(parameter) in loose)
        stepped = self._stepper.step(optimizer, max_norm, scaler)
        self.grad_norm = self._stepper.norm
        return stepped

    def _refuse_newcomers(self, is_trained: Callable[[Tensor], bool]) -> None:
        self._sync.require_open()
        model = self._model() if self._sync.planner.axes else None
        for name, parameter in () if model is None else model.named_parameters():
            if not has_reducer(parameter) and is_trained(parameter):
                raise UsageError(
                    f"{name} was added after this reducer was built. Build the reducer last."
                )

    def close(self) -> None:
        """Stop reducing, and give the parameters their marks back."""
        self._sync.close()

    def __str__(self) -> str:
        names, members = list(self._sync.parameters), self._sync.members()
        lines = []
        for bucket in reversed(self._buckets):
            size = sum(members[index][1].nominal_bytes for index in bucket) / 2**20
            span = f"{names[bucket[0]]} to {names[bucket[-1]]}"
            lines.append(f"parameters {bucket[0]}-{bucket[-1]} ({span}), {size:.2f} MiB")
            for bucket_group in self._sync.bucket_groups:
                planner = [members[index][1] for index in bucket]
                if count := sum(
                    bucket_group.peers in (d.averaged if bucket_group.average else d.summed)
                    for d in planner
                ):
                    verb = "averaged" if bucket_group.average else "summed"
                    lines.append(f"  {count} {verb} over ranks {bucket_group.peers.ranks}")
        for name, (_, plan) in zip(names, members, strict=True):
            lines += [f"{name}: summed between replicated heads"] * (plan.heads is not None)
            lines += [f"{name}: marked no_sync"] * bool(plan.record.distinct)
        return "\n".join(lines)
