"""Decides which patches of a table are in force. Changes nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from vendor_layers.errors import PatchError, VendorLayersError
from vendor_layers.patching import lookup
from vendor_layers.patching.conditions import Condition, Marker, Scope, option
from vendor_layers.patching.table import Patch, Source, load_table

Status = Literal["active", "inactive", "overridden", "undecided"]
Sources = Source | Sequence[Source]


@dataclass(frozen=True)
class Decision:
    patch: Patch
    status: Status
    reason: str = ""


@dataclass(frozen=True)
class Plan:
    """What applying would do. Prints as a report.

    Attributes:
        decisions: For each patch in order, its `patch`, `status` and `reason`.
        unset: The options that a condition names and `args` does not have.
    """

    decisions: tuple[Decision, ...]
    unset: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """Plain data, as `vendor-layers patches --json` prints it."""
        patches = [
            {**describe(decision.patch), "status": decision.status, "reason": decision.reason}
            for decision in self.decisions
        ]
        return {"patches": patches, "unset": list(self.unset)}

    def __str__(self) -> str:
        lines = []
        target = None
        for decision in self.decisions:
            patch = decision.patch
            if patch.target != target:
                lines.append(target := patch.target)
            reason = f"  ({decision.reason})" if decision.reason else ""
            lines.append(f"  {decision.status:<10}  {patch.kind:<7}  {patch.patch_import}{reason}")
        if self.unset:
            lines.append(f"Unset options, read as false: {', '.join(self.unset)}")
        return "\n".join(lines) or "No patches."


def describe(patch: Patch) -> dict[str, str]:
    return {"target": patch.target, "patch_import": patch.patch_import, "kind": patch.kind}


def plan(
    table: Sources,
    args: object = None,
    *,
    device: str | None = None,
    backend: str | None = None,
    resolve: bool = True,
) -> Plan:
    """The status of every patch. A condition that needs a call is left undecided.

    Args:
        table: A table, or a list of tables in which later replacements override earlier ones.
        args: The options that conditions read: a mapping, or an object with attributes.
        device: The value of `device` in conditions, in place of the resolved one.
        backend: The value of `backend`, likewise.
        resolve: Whether to resolve the device and backend, which imports Paddle, when a condition
            needs one that was not given. Otherwise that condition is left undecided.
    """
    return Planner(args, device, backend, resolve=resolve, call=False).plan(table)


class Planner:
    def __init__(
        self, args: object, device: str | None, backend: str | None, *, resolve: bool, call: bool
    ) -> None:
        given = {} if args is None else args
        self._args = _ConditionArguments(given) if isinstance(given, Mapping) else given
        self._facts = {"device": device, "backend": backend}
        self._resolve = resolve
        self._call = call

    def plan(self, sources: Sources) -> Plan:
        several = isinstance(sources, list | tuple)
        tables: Any = sources if several else [sources]
        patches = [patch for table in tables for patch in load_table(table).patches]
        named = {name for patch in patches for c in patch._conditions for name in c.options}
        unset = sorted(name for name in named if option(self._args, name) is Marker.UNSET)
        return Plan(_override([self._decide(patch) for patch in patches]), tuple(unset))

    def _decide(self, patch: Patch) -> Decision:
        # The first round imports nothing, and often spares the second.
        waiting = patch._conditions
        for scope in (
            self._scope(patch, False, False),
            self._scope(patch, self._resolve, self._call),
        ):
            undecided = []
            for condition in waiting:
                holds = _holds(patch, condition, scope)
                if holds is False:
                    return Decision(patch, "inactive", f"false: {condition.text}")
                if holds is None:
                    undecided.append(condition)
            waiting = tuple(undecided)
        if not waiting:
            return Decision(patch, "active")
        needs = sorted(need for need in waiting[0].needs if self._facts.get(need) is None)
        return Decision(patch, "undecided", f"needs {' and '.join(needs)}: {waiting[0].text}")

    def _scope(self, patch: Patch, may_resolve: bool, may_call: bool) -> Scope:
        def fact(name: str) -> object:
            if self._facts[name] is None and may_resolve:
                from vendor_layers.resolver import resolve  # imports Paddle

                resolved = resolve()
                self._facts[name] = resolved.device if name == "device" else resolved.backend.name
            return Marker.UNKNOWN if self._facts[name] is None else self._facts[name]

        def call(name: str, values: list[object], keywords: dict[str, object]) -> object:
            if not may_call:
                return Marker.UNKNOWN
            owner, attribute = lookup.load(patch._functions[name])
            return getattr(owner, attribute)(*values, **keywords)

        return Scope(self._args, fact, call)


class _ConditionArguments(dict[str, Any]):
    """A mapping that a condition's function can also read as `args.name`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"args has no option {name!r}")
        return self[name]


def _holds(patch: Patch, condition: Condition, scope: Scope) -> bool | None:
    try:
        return condition.holds(scope)
    except Exception as error:
        if isinstance(error, VendorLayersError) and not isinstance(error, PatchError):
            raise  # the resolver's own message is the better one
        raise PatchError(
            f"{patch._place}: the condition {condition.text!r} failed with "
            f"{type(error).__name__}: {error}. Check the options and functions that it uses."
        ) from error


def _override(decisions: list[Decision]) -> tuple[Decision, ...]:
    """Lets the last active replacement of each target win."""
    winners: dict[str, Patch] = {}
    rivals: dict[str, Patch] = {}
    result = []
    for decision in reversed(decisions):
        patch = decision.patch
        if patch.kind == "replace" and decision.status == "undecided":
            rivals[patch.target] = patch
        elif patch.kind == "replace" and decision.status == "active":
            if winner := winners.get(patch.target):
                decision = Decision(patch, "overridden", f"by {winner.patch_import}")
            elif rival := rivals.get(patch.target):
                decision = replace(decision, reason=f"unless {rival.patch_import} applies")
            winners.setdefault(patch.target, patch)
        result.append(decision)
    return tuple(reversed(result))
