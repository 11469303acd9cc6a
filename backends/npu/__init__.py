"""Ascend NPUs, through the `paddle-custom-npu` plug-in. Tested on the emulator only."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from paddle import Tensor

from vendor_layers import toolkit
from vendor_layers.backend import Device, Refusal
from vendor_layers.backends.native import NativeBackend
from vendor_layers.backends.npu import fused, limits, plugin
from vendor_layers.backends.npu.layers import MC2ColumnSeqParallelLinear, MC2RowSeqParallelLinear
from vendor_layers.comm import Communicator
from vendor_layers.paddle_internals.groups import communicator_name

__all__ = ["MC2ColumnSeqParallelLinear", "MC2RowSeqParallelLinear", "NpuBackend"]

_MC2_LAYERS = {
    "ColumnSequenceParallelLinear": MC2ColumnSeqParallelLinear,
    "RowSequenceParallelLinear": MC2RowSeqParallelLinear,
}
_SECOND_GROUP = Refusal(
    "on an A2 chip all MC2 operators must share one communicator, and another group has it",
    "Give all layers the same mp_group, or name a later chip in VENDOR_LAYERS_NPU_CHIP.",
)


class NpuBackend(NativeBackend):
    devices = ("npu",)
    priority = 10

    def probe(self, device: Device) -> Refusal | None:
        if device.type != "npu":
            return Refusal(f"it serves npu, and the device is {device.type}", plugin.INSTALL)
        self._mc2 = toolkit.flag("FLAGS_NPU_MC2")
        self.regathers = toolkit.flag("FLAGS_NPU_MC2_Recompute") and self._mc2
        self._chip = limits.chip()
        self._operators = plugin.operators()
        self._names: dict[Any, str] = {}
        return super().probe(device)

    def implementation(self, operation: str) -> str | Refusal | None:
        if operation not in plugin.OPERATORS:
            return super().implementation(operation)
        if operation in limits.MC2_OPERATIONS and not self._mc2:
            return None
        operator, name = self._operators[operation], plugin.OPERATORS[operation]
        if isinstance(operator, Refusal):
            return operator
        if operation == "attention" and (refusal := fused.refuse_signature(operator)):
            return refusal
        # The label is compared between ranks, and the chip decides which calls are fused.
        return f"{name}, chip {self._chip}" if operation in limits.MC2_OPERATIONS else name

    def notes(self) -> list[str]:
        if not self._mc2:
            return ["MC2 is off. Set FLAGS_NPU_MC2=1 to fuse matmuls with their collectives."]
        return [limits.UNKNOWN_CHIP_NOTE] if self._chip == limits.UNKNOWN else []

    def mc2_refusal(self) -> Refusal | None:
        """Why the MC2 layer classes cannot serve, if they cannot."""
        if not self._mc2:
            return Refusal("MC2 is off", "Set FLAGS_NPU_MC2=1 before the first use of a layer.")
        needed = (self._operators[name] for name in ("all_gather_matmul", "matmul_reduce_scatter"))
        return next((found for found in needed if isinstance(found, Refusal)), None)

    def layer(self, name: str, portable: type) -> type | Refusal:
        if name not in _MC2_LAYERS or not self._mc2:
            return portable
        return self.mc2_refusal() or _MC2_LAYERS[name]

    def _operator(self, operation: str) -> Callable[..., Any]:
        operator = self._operators[operation]
        assert not isinstance(operator, Refusal)  # `implementation` has said so
        return operator

    def _fused(
        self,
        operation: str,
        x: Tensor,
        weight: Tensor,
        transpose: bool,
        comm: Communicator,
        *attributes: Any,
    ) -> Any:
        if refusal := limits.refuse(operation, self._chip, x, weight, comm.size):
            return refusal
        group = comm.group
        if group not in self._names:
            # The first group stays first after destroy_model_parallel: the runtime remembers it.
            if self._names and self._chip in limits.ONE_COMMUNICATOR:
                return _SECOND_GROUP
            self._names[group] = communicator_name(group, self.device.index)
        right = weight.t() if transpose else weight
        # No bias: two of the kernels refuse one, and the third would add it on every rank.
        return self._operator(operation)(x, right, None, self._names[group], *attributes)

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

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor | Refusal:
        return fused.rms_norm(self._operator("rms_norm"), x, weight, epsilon)

    def rotary_mul(self, x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor | Refusal:
        return fused.rotary_mul(self._operator("rotary_mul"), x, cos, sin, mode)

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        causal: bool,
        mask: Tensor | None,
        scale: float,
    ) -> Tensor | Refusal:
        operator = self._operator("attention")
        return fused.attention(operator, query, key, value, causal, mask, scale)
