"""Ascend NPUs, through the `paddle-custom-npu` plug-in. Tested on the emulator only."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from paddle import Tensor

from vendor_layers import toolkit
from vendor_layers.backend import Device, Refusal
from vendor_layers.backends.npu import fused, limits
from vendor_layers.backends.npu.layers import MC2ColumnSeqParallelLinear, MC2RowSeqParallelLinear
from vendor_layers.backends.table import TableBackend
from vendor_layers.comm import Communicator
from vendor_layers.paddle_internals.groups import Group, communicator_name

__all__ = ["MC2ColumnSeqParallelLinear", "MC2RowSeqParallelLinear", "NpuBackend"]

_MC2_LAYERS = {
    "ColumnSequenceParallelLinear": MC2ColumnSeqParallelLinear,
    "RowSequenceParallelLinear": MC2RowSeqParallelLinear,
}
_SECOND_GROUP = Refusal(
    "on an A2 chip all MC2 operators must share one communicator, and another group has it",
    "Give all layers the same mp_group, or name a later chip in VENDOR_LAYERS_NPU_CHIP.",
)
_SEVERAL_HOSTS = Refusal(
    "the group spans several hosts, and MC2 needs the HCCS links within one",
    "Keep each tensor group on one host.",
)


class NpuBackend(TableBackend):
    """The backend `npu`: Ascend's norm, rotary and attention, and MC2 under `FLAGS_NPU_MC2`."""

    devices = ("npu",)
    priority = 10
    package = "paddle_custom_device.npu"
    install = limits.INSTALL
    operators: ClassVar = fused.OPERATORS

    def probe(self, device: Device) -> Refusal | None:
        if refusal := super().probe(device):
            return refusal
        self._mc2 = toolkit.flag("FLAGS_NPU_MC2")
        self.regathers = toolkit.flag("FLAGS_NPU_MC2_Recompute") and self._mc2
        self._chip = limits.chip()
        self._fused_operators = {op: self.function(n) for op, n in limits.MC2_OPERATORS.items()}
        self._names: dict[Group, str | Refusal] = {}
        return None

    def function(self, name: str) -> Callable[..., Any] | Refusal:
        found = super().function(name)
        if refusal := limits.refuse_operator(name, self._vendors, self._chip):
            return refusal
        if name == "flash_attention_npu" and not isinstance(found, Refusal):
            return fused.refuse_signature(found) or found
        return found

    def implementation(self, operation: str) -> str | Refusal | None:
        if operation == "packed_attention":
            flash = self.function("flash_attention_npu")
            if isinstance(flash, Refusal):
                return flash
            cann = limits.cann_version(self._vendors)
            refusal = fused.refuse_packing(flash, self._chip, cann)
            return refusal or "flash_attention_npu, with is_varlen"
        if operation not in limits.MC2_OPERATORS:
            return super().implementation(operation)
        if not self._mc2:
            return None
        found = self._fused_operators[operation]
        # The label is compared between ranks, and the chip decides which calls are fused.
        label = f"{limits.MC2_OPERATORS[operation]}, chip {self._chip}"
        return found if isinstance(found, Refusal) else label

    def notes(self) -> list[str]:
        off = "MC2 is off. Set FLAGS_NPU_MC2=1 to fuse matmuls with their collectives."
        chip = f"The chip is {self._chip}."
        if (found := limits.found_chip()) not in (self._chip, limits.UNKNOWN):
            chip = f"VENDOR_LAYERS_NPU_CHIP says {self._chip}, but the chip is {found}. Unset it."
        return [chip] + [off] * (not self._mc2)

    def mc2_refusal(self) -> Refusal | None:
        """Why the MC2 layer classes cannot serve, if they cannot."""
        if not self._mc2:
            return Refusal("MC2 is off", "Set FLAGS_NPU_MC2=1 before the first use of a layer.")
        needed = map(self.implementation, ("all_gather_matmul", "matmul_reduce_scatter"))
        return next((found for found in needed if isinstance(found, Refusal)), None)

    def layer(self, name: str, portable: type) -> type | Refusal:
        if name not in _MC2_LAYERS or not self._mc2:
            return portable
        return self.mc2_refusal() or _MC2_LAYERS[name]

    def _name_for(self, group: Group) -> str | Refusal:
        """Every rank of the group asks at the same call."""
        # The first group stays first after destroy_model_parallel: the runtime remembers it.
        is_second = any(isinstance(name, str) for name in self._names.values())
        if is_second and self._chip in limits.ONE_COMMUNICATOR:
            return _SECOND_GROUP
        if len(set(toolkit.exchange(group, "the set-up of MC2", limits.host()))) > 1:
            return _SEVERAL_HOSTS
        return communicator_name(group, self.device.index)

    def _fused(
        self,
        operation: str,
        x: Tensor,
        weight: Tensor,
        transpose: bool,
        comm: Communicator,
        *attributes: Any,
    ) -> Any:
        if refusal := limits.refuse_mc2(operation, self._chip, x, weight, comm.size):
            return refusal
        if comm.group not in self._names:
            self._names[comm.group] = self._name_for(comm.group)
        name, operator = self._names[comm.group], self._fused_operators[operation]
        if isinstance(name, Refusal):
            return name
        assert not isinstance(operator, Refusal)  # `implementation` has said so
        # No bias: two of the kernels refuse one, and the third would add it on every rank.
        return operator(x, weight.t() if transpose else weight, None, name, *attributes)

    def all_gather_matmul(
        self, x: Tensor, weight: Tensor, transpose_weight: bool, comm: Communicator
    ) -> tuple[Tensor, Tensor] | Refusal:
        attributes = comm.size, 0, True, 0  # world_size, gather_index, gather_output, comm_turn
        out = self._fused("all_gather_matmul", x, weight, transpose_weight, comm, *attributes)
        return out if isinstance(out, Refusal) else (out[0], out[1])

    def matmul_reduce_scatter(
        self, x: Tensor, weight: Tensor, transpose_weight: bool, comm: Communicator
    ) -> Tensor | Refusal:
        attributes = comm.size, "sum", 0  # world_size, reduce_op, comm_turn
        return self._fused("matmul_reduce_scatter", x, weight, transpose_weight, comm, *attributes)

    def matmul_all_reduce(
        self, x: Tensor, weight: Tensor, transpose_weight: bool, comm: Communicator
    ) -> Tensor | Refusal:
        return self._fused("matmul_all_reduce", x, weight, transpose_weight, comm, "sum", 0)
