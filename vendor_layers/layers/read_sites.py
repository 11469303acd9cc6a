"""What the code that has just read a parameter from its layer does with it, by its bytecode."""

from __future__ import annotations

import dis
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType

_PRODUCTS = {"@", "BINARY_MATRIX_MULTIPLY", "matmul", "mm", "bmm", "einsum", "linear", "tensordot"}
_NOT_PLAIN = {"parallel_matmul", "linear_cross_entropy", "numpy"}
VALUE = "<value>"


@dataclass(frozen=True)
class ReadSite:
    """The place of one `layer.weight`.

    Attributes:
        uses: The attributes that it reads from the parameter, and `VALUE` if it passes the
            parameter itself on. A test for None is no use.
        is_in_product: Whether its line has a plain matrix product.
    """

    uses: frozenset[str]
    is_in_product: bool


@functools.lru_cache(4096)
def read_site(code: CodeType, offset: int) -> ReadSite:
    """`offset` is the frame's `f_lasti`."""
    steps = [s for s in dis.get_instructions(code) if s.opname not in ("EXTENDED_ARG", "TO_BOOL")]
    at = max(index for index, step in enumerate(steps) if step.offset <= offset)
    at += steps[at].opname == "PRECALL"  # in Python 3.11, of `getattr`
    uses = _uses(steps, at)
    if steps[at + 1].opname == "STORE_FAST":
        name = steps[at + 1].argval
        loads = [index for index, step in enumerate(steps) if _loads(step, name)]
        uses = {use for index in loads for use in _uses(steps, index)}
        uses |= {VALUE} if any(steps[index].argval != name for index in loads) else set()
    lines = {o: line for start, end, line in code.co_lines() for o in range(start, end, 2)}
    beside = [step for step in steps if lines.get(step.offset) == lines.get(steps[at].offset)]
    words = {word for step in beside for word in (step.opname, step.argrepr, str(step.argval))}
    return ReadSite(frozenset(uses), bool(words & _PRODUCTS) and not words & _NOT_PLAIN)


def _loads(step: dis.Instruction, name: str) -> bool:
    """From Python 3.13, one instruction may name two variables."""
    names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
    return "LOAD_FAST" in step.opname and name in names


def _uses(steps: Sequence[dis.Instruction], at: int) -> set[str]:
    """Of the value that step `at` leaves on the stack."""
    following = steps[at + 1]
    if following.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
        return {following.argval}
    if following.opname == "LOAD_CONST" and following.argval is None:
        following = steps[at + 2]
    return set() if following.opname.startswith(("IS_OP", "POP_JUMP", "POP_TOP")) else {VALUE}
