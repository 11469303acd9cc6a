"""A backend that is only a table: which of a vendor's operators serves each operation, and when."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import paddle
from paddle import Tensor

from vendor_layers.backend import OPERATIONS, Backend, Device, Refusal
from vendor_layers.backends.native import NativeBackend
from vendor_layers.paddle_internals.amp import without_autocast
from vendor_layers.tensors import dtype_name

__all__ = ["Operator", "TableBackend"]


@dataclass(frozen=True)
class Operator:
    """One row of the table. Its functions take the arguments of the backend's method.

    Attributes:
        name: The vendor's.
        call: `call(the vendor's function, *arguments)` gives the operation's result.
        dtypes: Those that the first argument may have.
        gradients: How many of the leading arguments get one. With 0 it serves inference only.
        limits: Each thing that it needs, in words, with a test of the arguments.
    """

    name: str
    call: Callable[..., Any]
    dtypes: Collection[str]
    gradients: int
    limits: Mapping[str, Callable[..., bool]] = field(default_factory=dict)

    def refusal(self, *arguments: Any) -> Refusal | None:
        """Why a call with these arguments is outside this row, or None."""
        if (dtype := dtype_name(arguments[0].dtype)) not in self.dtypes:
            return Refusal(f"{self.name} does not take {dtype}", f"Use {', '.join(self.dtypes)}.")
        for need, holds in self.limits.items():
            if not holds(*arguments):
                return Refusal(f"{self.name} needs {need}")
        if not any(map(needs_gradient, arguments[self.gradients :])):
            return None
        if self.gradients:
            return Refusal(f"{self.name} gives its tables or mask no gradient", "Detach them.")
        return Refusal(f"{self.name} has no gradient", "It serves under paddle.no_grad().")


def needs_gradient(x: object) -> bool:
    return isinstance(x, Tensor) and not x.stop_gradient and paddle.is_grad_enabled()


class TableBackend(NativeBackend):
    """Subclasses set these attributes. What is not in the table is as on `NativeBackend`.

    Attributes:
        operators: By the name of the operation.
        package: The module that has the operators as attributes, unless `load` is overridden.
        install: The remedy if they are missing.
    """

    operators: ClassVar[Mapping[str, Operator]] = {}
    package: ClassVar[str] = ""
    install: ClassVar[str] = ""

    def __init_subclass__(cls) -> None:
        for operation, row in vars(cls).get("operators", {}).items():
            setattr(cls, operation, _method(operation, row))

    def load(self) -> Any:
        """The object that has the vendor's operators as attributes."""
        return importlib.import_module(self.package)

    def probe(self, device: Device) -> Refusal | None:
        if self.devices and device.type not in self.devices:
            reason = f"it serves {', '.join(self.devices)}, and the device is {device.type}"
            return Refusal(reason, self.install)
        self._failure = self._vendors = None
        try:
            self._vendors = self.load()
        except Exception as error:  # it loads shared libraries, which fail in many ways
            reason = f"importing {self.package} raised {type(error).__name__}: {error}"
            self._failure = Refusal(reason, self.install)
        return super().probe(device)

    def function(self, name: str) -> Callable[..., Any] | Refusal:
        """The vendor's function of this name, or why there is none."""
        missing = self._failure or Refusal(f"{self.package} has no {name}", self.install)
        return getattr(self._vendors, name, None) or missing

    def implementation(self, operation: str) -> str | Refusal | None:
        if operation not in self.operators:
            return super().implementation(operation)
        found = self.function(name := self.operators[operation].name)
        return found if isinstance(found, Refusal) else name

    def notes(self) -> list[str]:
        """Also names each row that nothing would call."""
        unused = [
            f"The row {name!r} of {type(self).__name__}.operators is never used: there is no "
            "such operation. `vendor-layers explain` lists their names."
            for name in self.operators
            if name not in OPERATIONS
        ]
        return [*super().notes(), *unused]


def _method(operation: str, row: Operator) -> Callable[..., Any]:
    signature = inspect.signature(getattr(Backend, operation, lambda self, *arguments: None))

    def run(self: TableBackend, *arguments: Any, **keywords: Any) -> Any:
        if keywords:
            arguments = signature.bind(self, *arguments, **keywords).args[1:]
        function = getattr(self._vendors, row.name)
        with without_autocast():
            return row.refusal(*arguments) or row.call(function, *arguments)

    vars(run)["__signature__"] = signature
    return run
