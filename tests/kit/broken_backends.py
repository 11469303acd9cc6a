"""Each backend has one fault that the kit must catch."""

import time

import paddle

from vendor_layers.backend import Backend


def product(x, weight, transpose):
    return paddle.matmul(x, weight, transpose_y=transpose)


class BiasOnEveryRank(Backend):
    def layer(self, name, portable):
        class Row(portable):
            def forward(self, x):
                return super().forward(x) + (self.world_size - 1) * self.bias.detach()

        return Row if name == "RowParallelLinear" else portable


class MissingReduction(Backend):
    def matmul_all_reduce(self, x, weight, transpose_weight, comm):
        return product(x, weight, transpose_weight)


class ShardsOutOfOrder(Backend):
    def all_gather_matmul(self, x, weight, transpose_weight, comm):
        gathered = paddle.concat(comm.all_gather(x).split(comm.size)[::-1])
        return product(gathered, weight, transpose_weight), gathered


class TransposedWeight(Backend):
    def matmul_all_reduce(self, x, weight, transpose_weight, comm):
        return comm.all_reduce(product(x, weight, not transpose_weight))


class LostPrecision(Backend):
    def matmul(self, a, b, transpose_a, transpose_b, bias, precision):
        out = paddle.matmul(a.astype("float16").astype(a.dtype), b, transpose_a, transpose_b)
        return out if bias is None else out + bias


class UnusedFusedPath(Backend):
    def matmul_all_reduce(self, x, weight, transpose_weight, comm):
        return None


class Hang(Backend):
    def matmul_all_reduce(self, x, weight, transpose_weight, comm):
        time.sleep(600 * comm.rank)
        return comm.all_reduce(product(x, weight, transpose_weight))


class RanksDisagree(Backend):
    def matmul_all_reduce(self, x, weight, transpose_weight, comm):
        return comm.all_reduce(product(x, weight, transpose_weight)) * (1 + 1e-6 * comm.rank)


class WrongOnlyInBackward(Backend):
    def matmul_all_reduce(self, x, weight, transpose_weight, comm):
        return comm.all_reduce(product(x, weight, transpose_weight)) / (1 + transpose_weight)
