"""The survivors' work: they find the last finished step, and write what a save of it would have."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from vendor_layers.checkpoint.formats import transaction
from vendor_layers.checkpoint.formats.dtypes import FLOATS, convert
from vendor_layers.checkpoint.formats.transaction import UNCHANGED, Transaction
from vendor_layers.checkpoint.live import background, saving
from vendor_layers.checkpoint.live.coordinator import Coordinator
from vendor_layers.checkpoint.live.saving import Plan, Report, WriteTask
from vendor_layers.checkpoint.rescuing.deposits import Deposit, Depot
from vendor_layers.checkpoint.rescuing.own_state import OwnState
from vendor_layers.checkpoint.rescuing.progress import Progress
from vendor_layers.checkpoint.rescuing.stand_ins import Part, key_of, parts_of
from vendor_layers.comm import calls
from vendor_layers.comm.mailboxes import polls
from vendor_layers.comm.peers import Peers, Regroup, Survivors
from vendor_layers.core import settings
from vendor_layers.errors import CheckpointError, VendorLayersError
from vendor_layers.paddle_internals import queues
from vendor_layers.training import portions

SIGNALLED = "SIGTERM"  # as a `Progress.cause`
_ROLL_CALL_SECONDS = 15.0  # a live rank's watchdog answers at once, whatever its loop is doing


class _Refusal(Exception):
    """Every survivor raises it alike."""


class Writing:
    """This rank's part in a rescue."""

    def __init__(
        self,
        coordinator: Coordinator,
        folder: Path,
        peers: Peers,
        state: OwnState,
        progress: Progress,
    ) -> None:
        self._coordinator, self._folder, self._state = coordinator, folder, state
        self._progress, self._depot, self._survivors = progress, Depot(peers), Survivors(peers)
        self._rank, self._resolved = coordinator.rank, folder.resolve()
        self._causes: dict[int, str | None] = {}
        self._earlier_save: str | None = None
        self._own_shards: set[str] = set()

    def note_update(self) -> None:
        """A save that has begun by now is of an earlier step, whenever it may end."""
        self._earlier_save = saving.latest_shards.get(self._resolved)

    @property
    def is_first(self) -> bool:
        return self._rank == self._survivors.ranks[0]

    @property
    def was_signalled(self) -> bool:
        return SIGNALLED in self._causes.values()

    def run(self) -> str:
        """Returns what happened, or nothing if every rank has raised an error of its own."""
        seconds = _ROLL_CALL_SECONDS
        while True:  # each new start has fewer survivors that can write, or follows such a one
            with suppress(Regroup), portions.as_onlooker(), ExitStack() as stack:
                begun = self._survivors.together("roll call", self._progress.last_begun, seconds)
                result = self._attempt(max(begun.values()), stack)
                return result and f"{self._why()} {result}"
            seconds = self._seconds

    @property
    def _seconds(self) -> float:
        return settings.timeout() + 2 * self._progress.patience

    def _together(self, activity: str, step: Callable[..., Any], *arguments: Any) -> dict[int, Any]:
        return self._survivors.together(activity, lambda: step(*arguments), self._seconds)

    def _by(self, leader: int, activity: str, step: Callable[..., Any], *arguments: Any) -> Any:
        mine = functools.partial(step, *arguments) if self._rank == leader else lambda: None
        return self._together(activity, mine)[leader]

    def _why(self) -> str:
        """In the words by which the launcher tells a consequence from a cause."""
        if lost := sorted(set(range(self._coordinator.size)) - set(self._survivors.ranks)):
            return f"Lost {calls.name_ranks(lost)}."
        for rank, cause in self._causes.items():
            if cause:
                return f"On rank {rank}: {cause.rstrip('.')}."
        return "A rank had stopped answering."

    def _attempt(self, begun: int, stack: ExitStack) -> str:
        statuses = self._together("status", self._status, begun)
        self._causes = {rank: status["cause"] for rank, status in statuses.items()}
        raised = [cause for cause in self._causes.values() if cause not in (None, SIGNALLED)]
        if len(raised) == self._coordinator.size:  # the fault may lie in the weights
            return ""
        if any(status["is_saved"] for status in statuses.values()):
            return f"The last finished step is saved in {self._folder}."
        steps = {rank: status["step"] for rank, status in statuses.items() if not status["fault"]}
        obstacles = []
        for step in sorted(set(steps.values()), reverse=True):
            try:
                self._save(step, [rank for rank in steps if steps[rank] == step], stack)
            except _Refusal as refusal:
                obstacles.append(str(refusal))
            else:
                return f"The last finished step is now saved in {self._folder}."
        faults: dict[str, list[int]] = {}
        for rank in sorted(statuses.keys() - steps.keys()):
            faults.setdefault(statuses[rank]["fault"], []).append(rank)
        obstacles[1:] = [f"on {calls.name_ranks(r)}, {fault}" for fault, r in faults.items()]
        reasons = "; ".join(text.removesuffix(UNCHANGED).rstrip(". ") for text in obstacles)
        return f"Nothing could be saved in {self._folder}: {reasons}. {UNCHANGED}"

    def _status(self, begun: int) -> dict[str, Any]:
        progress = self._progress
        progress.catch_up(begun)
        progress.come_to_rest()
        background.wait_for_earlier()
        fault, is_saved = self._survivors.fault, False
        if not fault:
            later = {saving.latest_shards.get(self._resolved)} - {self._earlier_save}
            is_saved = transaction.is_committed(self._folder, self._own_shards | later)
            if progress.begun != progress.finished:
                fault = "the update is half applied"
            elif not progress.finished:
                fault = "no step has finished yet"
        return {
            "step": progress.finished,
            "fault": fault,
            "is_saved": is_saved,
            "cause": progress.cause,
        }

    def _save(self, step: int, ranks: list[int], stack: ExitStack) -> None:
        """`ranks` are the survivors that are at this step."""
        surveys = self._together("survey", self._survey, step, ranks, stack)
        deposits: list[Deposit | None] = [None] * self._coordinator.size
        for rank, data in (pair for survey in surveys.values() for pair in survey["deposits"]):
            if (known := deposits[rank]) is None or known.changes is None:
                deposits[rank] = Deposit.from_json(data)
        shards = surveys[leader := ranks[0]]["shards"]
        try:
            parts = parts_of(deposits, {rank: surveys[rank]["report"] for rank in ranks})
            plan = Plan(self._coordinator, self._folder, shards, [part.report for part in parts])
        except VendorLayersError as error:
            raise _Refusal(str(error)) from error
        self._own_shards.add(shards)
        self._by(leader, "start", self._open, stack)
        written = self._together("writing", self._write, plan, parts if self._rank in ranks else [])
        everything = [files for found in written.values() for files in found]
        self._by(leader, "commit", lambda: plan.commit(self._transaction, everything))

    def _survey(self, step: int, ranks: list[int], stack: ExitStack) -> Report:
        wanted = (r for r in range(self._coordinator.size) if r == self._rank or r not in ranks)
        found = {"deposits": [(r, d) for r in wanted if (d := self._depot.find(r, step))]}
        if self._rank not in ranks:
            return found
        self._require_unchanged()
        stack.enter_context(queues.past_a_stuck_queue())
        self._held, self._transaction = self._state.survey(), Transaction(self._folder)
        for section, local in self._held.tensors:
            is_weight = section == "model" and not local.tensor.stop_gradient
            if is_weight and local.dtype in FLOATS:
                values = convert(local.peek(), local.dtype, "float32")
                if np.isnan(values).any():
                    raise CheckpointError(f"{local.name} holds NaN")
        return found | {"report": self._held.report, "shards": self._transaction.shards}

    def _require_unchanged(self) -> None:
        if names := self._state.overwritten():
            raise CheckpointError(f"{names[0]} has been changed since the update")

    def _open(self, stack: ExitStack) -> None:
        """The lock may still be with a save that the death has cut short."""
        for _ in polls(settings.timeout()):
            with suppress(transaction.Locked):
                return stack.enter_context(self._transaction.open())
        return stack.enter_context(self._transaction.open())

    def _write(self, plan: Plan, parts: list[Part]) -> list[Report]:
        written = []
        for rank, part in enumerate(parts):
            is_writer = part.writer == self._rank
            mine = {
                (section, local.name): WriteTask.of(section, local)
                for section, local in self._held.tensors
                if part.sources.get((section, local.name)) == self._rank
            } | {(task.section, task.name): task for task in part.copies if is_writer}
            keys = (key for key in map(key_of, part.report["tensors"]) if key in mine)
            tasks = [mine[key] for key in keys if plan.is_written_by(rank, *key, mine[key].place)]
            own = (part.own_file, "") if is_writer else (None, f"-by{self._rank:05d}")
            written += [plan.write(rank, tasks, *own)] if tasks or is_writer else []
        if parts:
            self._require_unchanged()  # the loop's thread may have run meanwhile
        return written
