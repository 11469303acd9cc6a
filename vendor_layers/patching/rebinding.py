"""Makes the process's attributes match a list of patches.

Nothing is patched incrementally. Each change works out, from the originals, what every attribute
should hold, and then writes the difference. That one rule gives all-or-nothing (nothing is
written until everything is known), idempotence, and undoing in any order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from vendor_layers.errors import PatchError
from vendor_layers.patching import copies
from vendor_layers.patching.cells import Cell, function_of, member_like
from vendor_layers.patching.lookup import ABSENT, is_module, missing, within
from vendor_layers.patching.table import Patch


@dataclass(eq=False)
class Step:
    """An active patch. The other fields are filled in once its target's module is imported."""

    patch: Patch
    module: object = None
    path: tuple[str, ...] = ()
    value: Any = None
    homes: frozenset[str] = frozenset()  # the modules that define the patch
    status: str = "pending"
    optional: bool = False  # its target was made by a table that may have been undone


class StepError(PatchError):
    """A failure, with the patch to blame."""

    def __init__(self, step: Step, reason: str) -> None:
        super().__init__(f"{step.patch._place}: {reason}")
        self.step = step


@contextmanager
def blame(step: Step, doing: str) -> Iterator[None]:
    try:
        yield
    except StepError:
        raise
    except PatchError as error:
        raise StepError(step, str(error)) from error
    except Exception as error:
        raise StepError(step, f"{doing} failed with {type(error).__name__}: {error}") from error


@dataclass(frozen=True)
class _Binding:
    """What a cell held before any patch, and what it holds under them."""

    original: Any
    value: Any
    target: Cell  # the cell that the patch names; any other is a copy
    late: bool  # copied from the patched target, so it follows whatever `copies` says
    wrappers: tuple[Any, ...]
    step: Step


@dataclass
class State:
    """Everything that has been written, and what is needed to take it back."""

    bindings: dict[Cell, _Binding] = field(default_factory=dict)
    # Names that hold a patch because they mean the patch, not its target.
    natives: set[Cell] = field(default_factory=set)
    # Wrapped values are kept, so that an unrelated change does not run a wrapper again.
    made: dict[tuple[int, ...], tuple[Any, ...]] = field(default_factory=dict)

    def original(self, cell: Cell) -> Any:
        return self.bindings[cell].original if cell in self.bindings else cell.read()

    def forget_reassigned(self, module: object) -> None:
        """After a reload, what the module holds are new originals."""
        for cell, binding in list(self.bindings.items()):
            if cell.owner is module and cell.read() is not binding.value:
                del self.bindings[cell]


def rebind(state: State, steps: Sequence[Step]) -> State:
    """Leaves exactly `steps` in force and returns the new state, or raises and changes nothing."""
    draft = _Draft(state)
    draft.compose(steps)
    draft.commit()
    for step in steps:
        step.status = draft.statuses.get(step, "pending")
    return draft.new


class _Draft:
    def __init__(self, state: State) -> None:
        # A copy that its module has since reassigned is no longer ours to restore.
        kept = {c: b for c, b in state.bindings.items() if c == b.target or c.read() is b.value}
        self.old = replace(state, bindings=kept)
        self.new = State()
        self.statuses: dict[Step, str] = {}
        self._copies: dict[int, list[Cell]] = {}  # by the id of their original
        self._followers: dict[Cell, list[Cell]] = {}  # late copies, by their target

    def compose(self, steps: Sequence[Step]) -> None:
        # Classes before their methods, so that a method lands on the class that is in force.
        levels: dict[int, list[Step]] = {}
        for step in steps:
            levels.setdefault(len(step.path), []).append(step)
        targets = self._targets(levels.pop(1, []))
        self._scan(targets)
        self._compose_level(targets)
        for depth in sorted(levels):
            self._compose_level(self._targets(levels[depth]))
        fresh = _installed(self.new).keys() - _installed(self.old).keys()
        values = (b.value for b in self.new.bindings.values() if id(b.value) in fresh)
        self.new.natives |= copies.holders(values).keys() - self.old.bindings.keys()

    def _targets(self, steps: list[Step]) -> dict[Step, Cell]:
        targets = {}
        for step in steps:
            owner = step.module
            with blame(step, "finding the target"):
                for name in step.path[:-1]:
                    parent, owner = owner, self._lookup(Cell(owner, name))
                    if owner is ABSENT and step.optional:
                        break
                    if owner is ABSENT:
                        raise missing(step.patch.target, parent, name)
                else:
                    targets[step] = Cell(owner, step.path[-1])
                    self._lookup(targets[step])  # a lazy module binds the name now, before the scan
        return targets

    def _own(self, cell: Cell) -> Any:
        binding = self.new.bindings.get(cell)
        return binding.value if binding else self.old.original(cell)

    def _lookup(self, cell: Cell) -> Any:
        """The attribute as it would be with the patches composed so far."""
        if isinstance(cell.owner, type):
            values = (self._own(Cell(base, cell.name)) for base in cell.owner.__mro__)
            return next((value for value in values if value is not ABSENT), ABSENT)
        if is_module(cell.owner):
            if self._own(cell) is ABSENT and cell not in self.old.bindings:
                cell.write(getattr(cell.owner, cell.name, ABSENT))  # pins a lazy name
            return self._own(cell)
        if (value := self._own(cell)) is not ABSENT:
            return value
        # What an instance gets from its class is kept, since getattr will later find our patch.
        return self._keep(
            lambda: getattr(cell.owner, cell.name, ABSENT), cell.owner, name=cell.name
        )

    def _scan(self, targets: dict[Step, Cell]) -> None:
        """Finds the copies of the targets, those made since the last change included."""
        installed = _installed(self.old)
        found = copies.holders(
            [self.old.original(cell) for cell in targets.values()]
            + [bindings[0].value for bindings in installed.values()]
        )
        for cell, value in found.items():
            if id(value) not in installed or cell in self.old.bindings:
                continue
            if source := self._source(cell, installed[id(value)]):
                self.old.bindings[cell] = replace(source, late=True)
            else:
                self.new.natives.add(cell)
        for cell in {**found, **self.old.bindings}:
            original = self.old.original(cell)
            if is_module(cell.owner) and copies.traceable(original):
                self._copies.setdefault(id(original), []).append(cell)
        for cell, binding in self.old.bindings.items():
            if binding.late:
                self._followers.setdefault(binding.target, []).append(cell)

    def _source(self, cell: Cell, candidates: list[_Binding]) -> _Binding | None:
        """The binding that a name for a patched value was copied from, if it was."""
        seen = set()
        while cell not in self.old.natives:
            seen.add(cell)
            source = copies.imported_from(cell)
            if source is not None and source in self.old.bindings:
                return self.old.bindings[source]
            if source is not None and source not in seen:
                cell = source
                continue
            # A package may hand out its own patch from a lazy __getattr__.
            name = copies.module_name(cell)
            if any(within(home, name) for binding in candidates for home in binding.step.homes):
                return None
            return next((b for b in candidates if b.target.name == cell.name), candidates[0])
        return None

    def _compose_level(self, targets: dict[Step, Cell]) -> None:
        winners = {cell: step for step, cell in targets.items() if step.patch.kind == "replace"}
        created = {cell for step, cell in targets.items() if step.patch.create}
        # A patch that calls the original must not find itself, or another patch, under that name.
        homes: dict[int, set[str]] = {}
        for step, cell in targets.items():
            homes.setdefault(id(self.old.original(cell)), set()).update(step.homes)

        def order(step: Step) -> tuple[int, bool]:
            owner = targets[step].owner  # a subclass wraps what its patched base gives it
            return len(owner.__mro__) if isinstance(owner, type) else 0, step.patch.kind == "wrap"

        for step in sorted(targets, key=order):
            cell = targets[step]
            replaces = step.patch.kind == "replace"
            if replaces and winners[cell] is not step:
                same = winners[cell].value is step.value
                self.statuses[step] = "applied" if same else "overridden"
                continue
            current = self._lookup(cell)
            if current is ABSENT and not (replaces and cell in created):
                if step.optional:
                    continue
                with blame(step, "finding the target"):
                    raise missing(step.patch.target, cell.owner, cell.name)
            rebound = [
                copy
                for copy in self._reach(step, cell, current)
                if copies.module_name(copy) not in homes[id(self.old.original(cell))]
                and not (replaces and copy in winners)
            ]
            self._bind(step, cell, current, rebound)
            self.statuses[step] = "applied"

    def _reach(self, step: Step, cell: Cell, current: Any) -> list[Cell]:
        """The copies that a patch of `cell` may rebind."""
        packages = step.patch.copies
        known = self._copies.get(id(self.old.original(cell)), []) if is_module(cell.owner) else []
        if packages is not None:
            known = [c for c in known if any(within(copies.module_name(c), p) for p in packages)]
        return [c for c in (*known, *self._followers.get(cell, [])) if self._own(c) is current]

    def _bind(self, step: Step, cell: Cell, current: Any, copies: list[Cell]) -> None:
        wrappers = self.new.bindings[cell].wrappers if cell in self.new.bindings else ()
        if step.patch.kind == "wrap":
            if any(wrapper == step.value for wrapper in wrappers):
                return
            wrappers += (step.value,)
        with blame(step, f"applying {step.patch.patch_import}"):
            value = self._keep(
                lambda: _patched(step, cell, current),
                *(cell.owner, current, step.value),
                name=f"{cell.name} {step.patch.kind}",
            )
        for copy in (*copies, cell):
            before = self.old.bindings.get(copy)
            late = before is not None and before.late
            earlier = self.new.bindings.get(copy)
            target = copy if earlier and earlier.target == copy else cell
            self.new.bindings[copy] = _Binding(
                self.old.original(copy), value, target, late, wrappers, step
            )

    def _keep(self, make: Callable[[], Any], *inputs: object, name: str) -> Any:
        """`make()`, or what it gave last time for the same inputs."""
        key = (*map(id, inputs), hash(name))
        # The inputs are stored too, so that their ids stay theirs.
        self.new.made[key] = self.new.made.get(key) or self.old.made.get(key) or (make(), *inputs)
        return self.new.made[key][0]

    def commit(self) -> None:
        written = []
        try:
            for cell, binding in {**self.old.bindings, **self.new.bindings}.items():
                before = self.old.bindings.get(cell)
                value = self._own(cell)
                if before is not None and before.value is value:
                    continue
                previous = cell.read()
                with blame(binding.step, "assigning to the target"):
                    cell.write(value)
                written.append((cell, previous))
        except BaseException:
            for cell, previous in reversed(written):
                cell.write(previous)
            raise


def _installed(state: State) -> dict[int, list[_Binding]]:
    """The module-level targets that have an original to go back to, by the id of their value."""
    installed: dict[int, list[_Binding]] = {}
    for cell, binding in state.bindings.items():
        if cell == binding.target and is_module(cell.owner) and binding.original is not ABSENT:
            installed.setdefault(id(binding.value), []).append(binding)
    return installed


def _patched(step: Step, cell: Cell, current: Any) -> Any:
    in_class = isinstance(cell.owner, type)
    value = step.value
    if step.patch.kind == "wrap":
        value = value(function_of(current) if in_class else current)
        if value is None:
            raise PatchError(
                f"the wrapper {step.patch.patch_import} returned None. Return the new value, or "
                'set "kind": "replace" if it is not a wrapper'
            )
    return member_like(current, value, cell) if in_class else value
