"""Why a case failed, in a form that is equal for all the cases that one repair would mend."""

from __future__ import annotations

import re
import traceback
from pathlib import Path
from typing import NamedTuple

from vendor_layers.testing.kit.kernel_log import Trace

MISSING, KERNEL_RAISED, RAISED = "missing kernel", "kernel raised", "raised"
NO_RESULT, WRONG, CRASHED, HUNG = "no result", "wrong result", "crashed", "hung"
# These fail the kit, though no one case fails for them.
NOT_LOADED, UNSTABLE = "not loaded", "unstable"

_NOT_REGISTERED = re.compile(
    r"(?:with key \([^`]*, (?P<dtype>\w+)\) of )?kernel `(?P<name>\w+)` is not registered"
)
# Paddle's and a plug-in's errors end with their place in C++. Any other starts with its category.
_FROM_CPP = re.compile(r"^\(\w+\) |\.(cc|cpp|cu|h|hpp|mlu|xpu):\d+[)\]]")
_AROUND_KERNELS = re.compile(r"pybind/(?!exception)|py_?layer|/distributed/")
_LONGEST = 600


class Cause(NamedTuple):
    """`name` is that of a kernel, of a backend's method or of a subject."""

    kind: str
    name: str
    dtype: str = ""
    message: str = ""

    @property
    def key(self) -> tuple[str, str, str]:
        """One error reads differently for each size and dtype."""
        return self.kind, self.name, re.sub(r"\[[-\d, ]*\]|b?float\d+|\d+", "", self.message)


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[-_LONGEST:]}"


def cause_of(error: Exception, subject: str, trace: Trace) -> Cause:
    text, last = str(error).strip(), trace.last
    if found := _NOT_REGISTERED.search(text):
        return Cause(MISSING, found["name"], found["dtype"] or (last.dtype if last else ""))
    if "holder_ should not be null" in text:
        # Paddle asks for a tensor's place before it logs an operator, and for its memory after.
        earlier = trace.ran if "DenseTensor::place()" in text else trace.ran[:-1]
        if maker := next(filter(None, reversed(earlier)), None):
            return Cause(NO_RESULT, *maker, "The next operator found a tensor without memory.")
    name, file = subject, ""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        function, file = frame.f_code.co_name, Path(frame.f_code.co_filename).name
        if (file, function) == ("dispatcher.py", "attempt"):
            name = frame.f_locals["operation"]
        elif file == "groups.py" and "self" in frame.f_locals:  # a call of the device's library
            name, last = function.removeprefix("start_"), None
    if last is not None and _FROM_CPP.search(text) and not _AROUND_KERNELS.search(text):
        return Cause(KERNEL_RAISED, *last, summary(error))
    return Cause(RAISED, name, "", summary(error))
