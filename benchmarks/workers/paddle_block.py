"""The same MLP and block on Paddle's own layers, in one process."""

from __future__ import annotations

import json
from collections.abc import Callable

import paddle
from paddle import Tensor, nn
from timing import FFN, HEADS, HIDDEN, TOKENS, best_seconds

WIDTH = HIDDEN // HEADS


class Block(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        shapes = [(HIDDEN, HIDDEN)] * 4 + [(HIDDEN, FFN)] * 2 + [(FFN, HIDDEN)]
        self.linears = nn.LayerList([nn.Linear(*shape, bias_attr=False) for shape in shapes])
        self.norms = nn.ParameterList([self.create_parameter([HIDDEN]) for _ in range(2)])
        self.cos, self.sin = paddle.rand([TOKENS, WIDTH]), paddle.rand([TOKENS, WIDTH])
        self.future = paddle.triu(paddle.full([TOKENS, TOKENS], -1e9), 1)

    def mlp(self, x: Tensor) -> Tensor:
        gate, up, down = self.linears[4:]
        return down(nn.functional.silu(gate(x)) * up(x))

    def norm(self, x: Tensor, index: int) -> Tensor:
        return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + 1e-5) * self.norms[index]

    def rotate(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * self.cos + paddle.concat([-second, first], -1) * self.sin

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x, 0)
        q, k, v = (f(normed).reshape([0, HEADS, -1]).transpose([1, 0, 2]) for f in self.linears[:3])
        scores = paddle.matmul(self.rotate(q) * WIDTH**-0.5, self.rotate(k), transpose_y=True)
        mixed = nn.functional.softmax(scores + self.future) @ v
        x = x + self.linears[3](mixed.transpose([1, 0, 2]).flatten(1))
        return x + self.mlp(self.norm(x, 1))


def main() -> None:
    block, values, grad = Block(), paddle.randn([TOKENS, HIDDEN]), paddle.randn([TOKENS, HIDDEN])

    def step(function: Callable[[Tensor], Tensor]) -> None:
        x = values.detach()
        x.stop_gradient = False
        function(x).backward(grad)
        block.clear_gradients(set_to_zero=False)

    print(
        json.dumps(best_seconds({"mlp": lambda: step(block.mlp), "block": lambda: step(block)}, 3))
    )


if __name__ == "__main__":
    main()
