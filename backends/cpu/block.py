"""A transformer block's forward and backward, with no tensor between one kernel and the next.

It makes the calls that the separate operations would, so in float32 its numbers are theirs, bit for
bit. The norms' and the gate's results are not kept: their backward kernels give them again.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from vendor_layers.backend import BlockOptions, BlockResult, BlockWeights, Refusal
from vendor_layers.backends.cpu.attention import RotaryAttention, stay_tame
from vendor_layers.backends.cpu.functions import dense
from vendor_layers.backends.cpu.libraries import Kernels, OneDnn
from vendor_layers.backends.cpu.memory import FLOAT32, empty
from vendor_layers.errors import BackendError
from vendor_layers.paddle_internals.storage import shared_run

_JUNK = Refusal("its heads hold huge values or NaN, which attention must hide from other tokens")
_ALIGNED = 32  # values
_FIRST_NORM, _QKV, _OUTPUT, _SECOND_NORM, _GATE_UP, _DOWN = range(len(BlockWeights._fields))


class _Matrix(NamedTuple):
    """Contiguous memory inside `owner`, from its value number `start` on."""

    at: int
    rows: int
    columns: int
    is_narrow: bool
    owner: Tensor
    start: int = 0

    def shaped(self, rows: int, columns: int) -> _Matrix:
        return _Matrix(self.at, rows, columns, self.is_narrow, self.owner, self.start)

    def tensor(self) -> Tensor:
        flat = self.owner.detach().reshape([-1])
        run = shared_run(flat, self.start, self.start + self.rows * self.columns)
        return run.reshape([self.rows, self.columns])


def _matrix_of(x: Tensor) -> _Matrix:
    """A vector is one row."""
    *rows, columns = x.shape
    return _Matrix(x.data_ptr(), math.prod(rows), columns, False, x)


def _cut(
    rows: int, widths: Sequence[int], is_narrow: bool = False, owner: Tensor | None = None
) -> list[_Matrix]:
    """Matrices side by side in one tensor: a new one, or one that has been cut so before."""
    starts = [0]
    for width in widths:
        starts.append(starts[-1] + -(-rows * width // _ALIGNED) * _ALIGNED)
    if owner is None:
        owner = empty([starts[-1]], paddle.bfloat16 if is_narrow else FLOAT32)
    first, size = owner.data_ptr(), 2 if is_narrow else 4
    return [
        _Matrix(first + size * start, rows, width, is_narrow, owner, start)
        for start, width in zip(starts, widths, strict=False)
    ]


class Block:
    """One call. It holds sizes and options, and between forward and backward no tensor."""

    def __init__(
        self,
        onednn: OneDnn,
        kernels: Kernels,
        x: Tensor,
        cos: Tensor,
        weights: BlockWeights,
        options: BlockOptions,
    ) -> None:
        self._kernels, self._epsilons = kernels, options.epsilons
        self._rounds = options.precision == "bfloat16" and onednn.gemm_bfloat16 is not None
        self._gemm: Any = onednn.gemm_bfloat16 if self._rounds else onednn.gemm
        (self._tokens, self._hidden), (rows, length, _, width) = x.shape, cos.shape
        self._fused, self._mixed = weights.qkv.shape[1], weights.output.shape[0]
        self._inner = weights.down.shape[0]
        self._statistics = 1, 1, 2 * self._mixed // width  # of the two norms, and of attention
        # What is kept: the heads, attention's result, the first sum, and the gate with its input.
        # If it rounds, so is a copy of `x`.
        self._kept = self._fused, self._mixed, self._hidden, 2 * self._inner
        self._kept += (self._hidden,) * self._rounds
        attention = RotaryAttention(
            kernels, options.attention, self._rounds, options.key_heads, options.rotary_mode
        )
        shape = self._tokens // length, length, self._fused // width, width
        self._attention = attention.arguments(shape, rows)

    def _spares(self) -> list[_Matrix]:
        """Room for the roundings of two activations and of a weight."""
        widest = max(self._kept)
        weight = -(-self._hidden * widest // self._tokens)
        return _cut(self._tokens, (widest, max(self._inner, self._hidden), weight), True)

    def _operand(self, x: _Matrix, spare: _Matrix) -> _Matrix:
        if not self._rounds or x.is_narrow:
            return x
        self._kernels.to_bfloat16(x.at, spare.at, x.rows, x.columns, x.columns)
        return spare.shaped(x.rows, x.columns)

    def _multiply(self, forms: tuple[bytes, bytes], a: _Matrix, b: _Matrix, out: _Matrix) -> None:
        depth = a.rows if forms[0] == b"T" else a.columns
        operands = a.at, a.columns, b.at, b.columns, 0.0, out.at, out.columns
        if status := self._gemm(*forms, out.rows, out.columns, depth, 1.0, *operands):
            raise BackendError(
                f"oneDNN failed with status {status} on {[out.rows, depth]} by "
                f"{[depth, out.columns]}. Set VENDOR_LAYERS_BACKEND=native to go on without it."
            )

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, weights: BlockWeights
    ) -> BlockResult | Refusal:
        kernels, tokens, rounds = self._kernels, self._tokens, self._rounds
        sizes, inner = (tokens, self._hidden), self._inner
        kept = _cut(tokens, self._kept, rounds)
        first_rstd, second_rstd, statistics = _cut(tokens, self._statistics)
        normed, gated, *wide = _cut(tokens, (self._hidden, inner, *self._kept[:4] * rounds))
        qkv, mixed, total, gate_up = wide or kept
        given, out = _matrix_of(x), _matrix_of(empty(sizes))
        spare, _, spare_weight = self._spares() if rounds else kept[:3]
        norm1, to_heads, from_heads, norm2, to_gate, from_gate = map(_matrix_of, weights)

        def project(rows: _Matrix, weight: _Matrix, result: _Matrix) -> None:
            operands = self._operand(rows, spare), self._operand(weight, spare_weight)
            self._multiply((b"N", b"N"), *operands, result)

        first = given.at, None, norm1.at, normed.at, None, first_rstd.at
        kernels.rms_norm_forward(*first, *sizes, self._epsilons[0])
        project(normed, to_heads, qkv)
        if not stay_tame(kernels, qkv.at, tokens * self._fused, cos, sin):
            return _JUNK
        heads = self._operand(qkv, kept[0]).at, cos.data_ptr(), sin.data_ptr()
        kernels.rotary_attention(*heads, mixed.at, statistics.at, None, None, *self._attention)
        project(self._operand(mixed, kept[1]), from_heads, out)
        second = given.at, out.at, norm2.at, normed.at, total.at, second_rstd.at
        kernels.rms_norm_forward(*second, *sizes, self._epsilons[1])
        project(normed, to_gate, gate_up)
        halves = gate_up.at, gate_up.at + 4 * inner
        kernels.swiglu_forward(*halves, gated.at, tokens, inner, 2 * inner, False)
        for activation, copy in zip((total, gate_up, given), kept[2:], strict=False):
            self._operand(activation, copy)
        project(gated, from_gate, out)
        kernels.add_to(out.at, total.at, math.prod(sizes))
        tensors = kept[0].owner, statistics.owner, cos, sin, *[x] * (not rounds)
        return BlockResult(out.owner, tensors, self._gradients)

    def _gradients(
        self, tensors: Sequence[Tensor], weights: BlockWeights, grad: Tensor, wanted: Sequence[Any]
    ) -> list[Tensor | None]:
        kernels, tokens, rounds = self._kernels, self._tokens, self._rounds
        hidden, inner = self._hidden, self._inner
        qkv, mixed, total, gate_up, *copy = _cut(tokens, self._kept, rounds, tensors[0])
        first_rstd, second_rstd, statistics = _cut(tokens, self._statistics, False, tensors[1])
        # All at once, since Paddle's calls cost ten times as much just after a matmul.
        matrices, dx = list(map(_matrix_of, weights)), _matrix_of(empty([tokens, hidden]))
        results = [
            _matrix_of(empty(weight.shape)) if is_wanted is True else None
            for weight, is_wanted in zip(weights, wanted, strict=True)
        ]
        heads = qkv.at, tensors[2].data_ptr(), tensors[3].data_ptr(), mixed.at, statistics.at
        x = copy[0] if rounds else _matrix_of(tensors[4])
        widths = hidden, hidden, hidden, max(inner, self._mixed), max(self._kept) * rounds
        normed, dnormed, dtotal, dinner, wide = _cut(tokens, widths)
        # The gate's gradient takes the place of its input. Later, that of the heads does.
        if not rounds:
            wide = gate_up if self._fused <= 2 * inner else _cut(tokens, [self._fused])[0]
        spare_grad, spare, spare_weight = self._spares() if rounds else [wide] * 3
        found: list[Tensor | None] = [None] * len(weights)

        def result_for(place: int) -> _Matrix:
            result = results[place] or _matrix_of(empty(weights[place].shape))
            found[place] = result.owner if wanted[place] else None
            return result

        def through(place: int, dy: _Matrix, dx: _Matrix) -> _Matrix:
            """Returns `dy` as an operand."""
            dy = self._operand(dy, spare_grad)
            self._multiply((b"N", b"T"), dy, self._operand(matrices[place], spare_weight), dx)
            return dy

        def weight_gradient(place: int, inputs: _Matrix, dy: _Matrix) -> None:
            if add := wanted[place]:
                inputs = self._operand(inputs, spare)
                if add is True or not add(inputs.tensor(), dy.tensor()):
                    self._multiply((b"T", b"N"), inputs, dy, result_for(place))

        def through_norm(place: int, x: _Matrix, rstd: _Matrix, dsum: _Matrix, dx: _Matrix) -> None:
            """It leaves the norm's result in `normed`."""
            dweight = result_for(place)
            inputs = x.at, matrices[place].at, rstd.at, dnormed.at, dsum.at
            outputs = dx.at, None, dweight.at, normed.at
            kernels.rms_norm_backward(*inputs, *outputs, tokens, hidden, rounds)

        dout, dgated = _matrix_of(dense(grad)), dinner.shaped(tokens, inner)
        dy, dgate_up = through(_DOWN, dout, dgated), wide.shaped(tokens, 2 * inner)
        inputs = gate_up.at, gate_up.at + (2 if rounds else 4) * inner, dgated.at
        outputs = dgate_up.at, dgate_up.at + 4 * inner, dgated.at  # which becomes the gate's result
        kernels.swiglu_backward(*inputs, *outputs, tokens, inner, 2 * inner, rounds)
        weight_gradient(_DOWN, dgated, dy)
        dy = through(_GATE_UP, dgate_up, dnormed)
        through_norm(_SECOND_NORM, total, second_rstd, dout, dtotal)
        weight_gradient(_GATE_UP, normed, dy)

        dmixed, dqkv = dinner.shaped(tokens, self._mixed), wide.shaped(tokens, self._fused)
        weight_gradient(_OUTPUT, mixed, through(_OUTPUT, dtotal, dmixed))
        kernels.rotary_attention(*heads, dmixed.at, dqkv.at, *self._attention)
        dy = through(_QKV, dqkv, dnormed)
        through_norm(_FIRST_NORM, x, first_rstd, dtotal, dx)
        weight_gradient(_QKV, normed, dy)
        return [dx.owner, *found]
