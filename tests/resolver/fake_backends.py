"""Backends that tests register through real entry points."""

from vendor_layers.backend import Backend, Refusal
from vendor_layers.backends.table import Operator, TableBackend


class NoDevices(Backend):
    priority = 200

    def probe(self, device):
        return Refusal("its driver reports 0 devices", "Uninstall it.")


class TwoDevices(Backend):
    pass


class TwoRanksOnly(Backend):
    def matmul_reduce_scatter(self, x, weight, transpose_weight, comm):
        if comm.size != 2:
            return Refusal(f"its kernel runs at degree 2, not {comm.size}")
        return comm.reduce_scatter(x @ (weight.t() if transpose_weight else weight))


class StrayRow(TableBackend):
    priority = 200
    package = "paddle"
    operators = dict.fromkeys(["gelu", "softmax"], Operator("tanh", print, ["float32"], 1))
