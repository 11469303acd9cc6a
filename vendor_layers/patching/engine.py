"""Applies and undoes tables, now or when their targets are imported."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from vendor_layers.errors import PatchError
from vendor_layers.patching import lookup
from vendor_layers.patching.cells import Cell
from vendor_layers.patching.hook import ImportHook
from vendor_layers.patching.planning import Plan, Planner, Sources, describe
from vendor_layers.patching.rebinding import State, Step, StepError, blame, rebind


class Handle:
    """Applied tables. As a context manager, undoes them on the way out.

    Attributes:
        plan: The status of every patch, with every condition decided.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._steps = [Step(d.patch) for d in plan.decisions if d.status == "active"]

    def undo(self) -> None:
        """Takes these patches away and leaves those of other handles. Safe to call again."""
        _ENGINE.remove(self)

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def apply(
    table: Sources, args: object = None, *, device: str | None = None, backend: str | None = None
) -> Handle:
    """Applies every active patch, or raises PatchError and applies none.

    A target whose module is not imported yet is patched when it is. If that fails, the import
    raises PatchError and the whole handle is undone. The arguments are those of `plan`.
    """
    handle = Handle(Planner(args, device, backend, resolve=True, call=True).plan(table))
    _ENGINE.add(handle)
    return handle


def install(feature: str, make_table: Callable[[], Sources]) -> None:
    """Applies the patches that a feature of this package needs, unless they are in force."""
    if feature not in _ENGINE.features:
        with _ENGINE.lock:
            if feature not in _ENGINE.features:
                _ENGINE.features[feature] = apply(make_table())


def installed() -> dict[str, Handle]:
    """By feature, the patches that this package has applied on its own.

    After a handle's `undo()`, the feature applies its patches again when it is next set up.
    """
    return dict(_ENGINE.features)


def applied() -> list[dict[str, str]]:
    """The patches in force or waiting for an import, each with status "applied" or "pending"."""
    rows = [{**describe(step.patch), "status": step.status} for step in _ENGINE.steps()]
    distinct = {tuple(row.values()): row for row in rows if row["status"] != "overridden"}
    return list(distinct.values())


class _Engine:
    def __init__(self) -> None:
        self._handles: list[Handle] = []
        self.features: dict[str, Handle] = {}
        self._state = State()
        self._hook = ImportHook(self._on_import)
        self.lock = threading.RLock()
        self._busy = False

    def steps(self) -> list[Step]:
        return [step for handle in self._handles for step in handle._steps]

    def add(self, handle: Handle) -> None:
        with self._exclusive():
            self._set_handles([*self._handles, handle])
            try:
                self._settle(changed=False)
            except BaseException as error:
                self._withdraw(handle)
                self._settle_or_withdraw(changed=False)  # the attempt may have imported targets
                if isinstance(error, StepError):
                    raise _failure(error, "Nothing was applied.") from error.__cause__
                raise

    def remove(self, handle: Handle) -> None:
        with self._exclusive():
            handles = self._handles
            if handle not in handles:
                return
            try:
                self._withdraw(handle)
            except StepError as error:
                self._set_handles(handles)
                raise _failure(error, "Nothing was undone.") from error.__cause__
            self.features = {name: own for name, own in self.features.items() if own is not handle}

    def _on_import(self, name: str) -> None:
        related = [step for step in self.steps() if lookup.within(step.patch.target, name)]
        if not related and self._hook.importing:
            return
        with self.lock:
            if self._busy:  # we caused this import, and look again when it returns
                return
            with self._exclusive():
                # Steps that had found their module before have just seen it imported anew.
                again = [step for step in related if step.module is not None]
                for step in again:
                    self._state.forget_reassigned(sys.modules.get(name))
                    step.module, step.status = None, "pending"
                self._settle_or_withdraw(changed=bool(again))

    def _settle_or_withdraw(self, changed: bool) -> None:
        failures = []
        while True:
            try:
                self._settle(changed)
                break
            except StepError as error:
                failures.append(error)
                culprits = [handle for handle in self._handles if error.step in handle._steps]
                if not culprits:
                    break
                self._withdraw(culprits[0])
        if failures:
            outcome = "Every patch that was applied with this one has been undone."
            raise _failure(failures[0], outcome) from failures[0].__cause__

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        with self.lock:
            if self._busy:
                raise PatchError(
                    "A table cannot be applied or undone from inside a wrapper, or while a "
                    "patch's module is being imported. Move that call out of the module"
                )
            self._busy = True
            try:
                yield
            finally:
                self._busy = False

    def _set_handles(self, handles: list[Handle]) -> None:
        self._handles = handles
        names = (name for s in self.steps() for name in (s.patch.target, s.patch.patch_import))
        self._hook.watch(frozenset(name.partition(".")[0] for name in names))

    def _withdraw(self, handle: Handle) -> None:
        self._set_handles([other for other in self._handles if other is not handle])
        for step in self.steps():
            if step.status != "pending":
                step.optional = True
            elif not step.optional:
                step.module = None  # found, but never tried: left for the next settling
        self._rebind()

    def _settle(self, changed: bool) -> None:
        """Patches all that can be reached. Doing so imports modules, which may bring more."""
        count = None
        while count != len(sys.modules):
            count = len(sys.modules)
            found = [self._prepare(step) for step in self.steps() if step.module is None]
            changed = changed or any(found)
            if changed and count == len(sys.modules):
                self._rebind()

    def _rebind(self) -> None:
        ready = [step for step in self.steps() if step.module is not None]
        self._state = rebind(self._state, ready)
        for step in ready:
            step.optional &= step.status == "pending"

    def _prepare(self, step: Step) -> bool:
        """Finds the step's module and imports its patch. False means that it has to wait."""
        patch = step.patch
        with blame(step, "finding the target"):
            found = lookup.locate(patch.target, self._hook.importing)
        if found is None:
            return False
        try:
            with blame(step, f"importing {patch.patch_import}"):
                self._load(step)
        except StepError:
            if self._hook.importing:  # maybe an import cycle; tried again when those finish
                return False
            raise
        step.module, step.path = found
        return True

    def _load(self, step: Step) -> None:
        value: object = step.patch._object
        homes = set()
        if value is None:
            owner, name = lookup.load(step.patch.patch_import)
            value = getattr(owner, name)
            if lookup.is_module(owner):
                homes.add(lookup.namespace(owner)["__name__"])
                # A patch that is itself a target means its original, whatever the order.
                if (original := self._state.original(Cell(owner, name))) is not lookup.ABSENT:
                    value = original
        if step.patch.kind == "wrap" and not callable(value):
            raise PatchError(
                f"{step.patch.patch_import} is not callable, so it cannot wrap. "
                'Set "kind": "replace"'
            )
        step.value, step.homes = value, frozenset(homes | _homes(value))


def _homes(value: object) -> set[str]:
    """The modules that define a patch."""
    code = getattr(value, "__globals__", {}).get("__name__")
    claimed = getattr(value, "__module__", None)
    # functools.wraps(original) makes a patch claim the original's module.
    if hasattr(value, "__wrapped__"):
        module = sys.modules.get(claimed or "")
        if Cell(module, getattr(value, "__name__", "")).read() is not value:
            claimed = None
    return {name for name in (code, claimed) if isinstance(name, str)}


def _failure(error: StepError, outcome: str) -> PatchError:
    return PatchError(f"{str(error).rstrip('.')}. {outcome}")


_ENGINE = _Engine()
