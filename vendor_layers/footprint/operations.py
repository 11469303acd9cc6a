"""What each operation keeps and needs, on a fused kernel or on its generic implementation.

The figures are bytes for each value. They were measured on the emulator, one operation at a time.
Those that do not go with `itemsize` are float32 and bool tensors inside the operation.
"""

from __future__ import annotations

from vendor_layers.core import quant_formats
from vendor_layers.footprint.costs import Cost, in_turn
from vendor_layers.footprint.run import Run
from vendor_layers.footprint.weights import Matrix
from vendor_layers.models import Rope
from vendor_layers.models.config import ACTIVATIONS

_DECODING_BYTES = {None: 0, quant_formats.INT8: 12, quant_formats.NF4: 20}
_CHUNK_LOGITS, _LEAST_CHUNK = 1 << 24, 128  # those of `linear_cross_entropy`


class Operations:
    """All but attention."""

    def __init__(self, run: Run) -> None:
        self._run, self._kernels, self._size = run, run.kernels, run.itemsize

    def norm(self, values: float, adds: bool = False) -> Cost:
        """With `adds`, that of the sum of two tensors."""
        size = self._size
        if self._kernels.has_vendors_layers:
            each = Cost(8, 20 - 2 * size, 20)
        elif self._run.precision in self._kernels.norm:
            each = Cost(size, 2 * size, 3 * size)
        else:
            each = Cost(12, 20, 24)
        if adds:
            each = each._replace(forward=each.kept + 3 * size + 8)
        return each.times(values)

    def rotary(self, values: float, tokens: int, rope: Rope) -> Cost:
        """Packed rows each have their own positions, which most kernels do not take."""
        run, kernels, size = self._run, self._kernels, self._size
        width = int(run.config.head_width * rope.fraction)
        is_fused = run.precision in kernels.rotary and width in kernels.rotary_widths
        if is_fused and (kernels.has_any_rotary or (run.rows == 1 and not rope.interleaved)):
            kept = size * kernels.rotary_keeps_input
            return Cost(kept, 2 * size, kept + 2 * size).times(values * rope.fraction)
        each = Cost(0, 20, 16) if kernels.prunes_products else Cost(8, 22, 20)
        tables = Cost(8, 8, 8).times(tokens * width * (size < 4))  # its own, in float32
        return each.times(values * rope.fraction).plus(tables)

    def gate(self, values: float) -> Cost:
        """The activation between the halves of a gated MLP. `values` are those of its output."""
        size, is_tanh = self._size, ACTIVATIONS[self._run.config.hidden_act]
        if is_tanh:
            return Cost(24 + 2 * size, 40 + size, 32 + 3 * size).times(values)
        if is_tanh is not None:
            return Cost(4 + 2 * size, 12 + 3 * size, 4 + 5 * size).times(values)
        is_fused = self._run.precision in self._kernels.swiglu
        return (Cost(2 * size, 3 * size, 5 * size) if is_fused else Cost(16, 28, 28)).times(values)

    def dropout(self, values: float) -> Cost:
        return Cost(1, 1 + 2 * self._size, 1 + 2 * self._size).times(values)

    def decoding(self, matrix: Matrix) -> float:
        """An accelerator decodes a whole quantised matrix for each product."""
        if matrix.codes == quant_formats.BFLOAT16:
            return matrix.values * self._size * (self._run.precision != matrix.codes)
        # Where rows begin inside a block, each value's scale is found by an index of its own.
        is_ragged = matrix.codes == quant_formats.NF4 and matrix.inputs % quant_formats.BLOCK > 0
        return matrix.values * (_DECODING_BYTES[matrix.codes] + 9 * is_ragged)

    def linear(self, matrix: Matrix, tokens: float, own_tokens: float | None = None) -> Cost:
        """A layer that is given `own_tokens` gathers the others."""
        size, is_trained = self._size, self._run.recipe.full
        x, out = size * tokens * matrix.inputs, size * tokens * matrix.outputs
        own = 0 if own_tokens is None else size * own_tokens * matrix.inputs
        # Paddle's own product keeps its input even if the weight is frozen.
        is_paddles = self._run.execution.tensor == 1 or self._kernels.has_vendors_layers
        is_paddles = matrix.codes is None and (is_paddles or matrix.experts is not None)
        kept = x if is_paddles else (x + own) * is_trained
        gradient, copies = size * matrix.values * is_trained, 1 + matrix.has_bias
        if matrix.experts is not None:  # the experts' results and gradients are then joined
            gradient, copies = 2 * gradient * matrix.experts, 2
        decoding = self.decoding(matrix)
        base = Cost(
            kept,
            x + own + max(copies * out, decoding),
            kept + out + max(x + gradient, decoding),
        )
        if not matrix.adapters:
            return base
        given = tokens if own_tokens is None else own_tokens
        adapter = self.adapter(matrix, given, tokens)
        if size == 4 and kept and own_tokens is None and not self._run.recipe.lora_dropout:
            adapter = adapter.plus(Cost(-x, -x, -x))  # both keep the same input
        return in_turn(base, adapter)

    def adapter(self, matrix: Matrix, given: float, tokens: float) -> Cost:
        """Its factors are float32, and so are the input that it keeps and its change."""
        size, inputs, outputs = self._size, given * matrix.inputs, tokens * matrix.outputs
        kept = 4 * (inputs + matrix.adapter_rank * tokens)
        if matrix.experts is None:  # the factors are scaled and joined in each call
            kept += 4 * matrix.adapter_rank * (matrix.outputs + matrix.inputs)
        kept += inputs * bool(self._run.recipe.lora_dropout)
        narrow = size * (size < 4)
        forward = narrow * inputs + (2 * size + 4 + narrow) * outputs
        backward = max((2 * size + 2 * narrow) * outputs, size * outputs + 4 * inputs)
        return Cost(kept, kept + forward, kept + backward)

    def lookup(self, table: Matrix, tokens: float) -> Cost:
        run, size = self._run, self._size
        values, is_trained = tokens * table.outputs, run.recipe.full
        kept = values * (run.execution.tensor > 1) * is_trained  # the mask of other ranks' tokens
        if is_trained and run.config.pad_token_id is not None:
            kept += 2 * size * values * (not self._kernels.prunes_products)
        kept += 4 * table.adapter_rank * tokens
        backward = size * (values + table.values) * is_trained
        return Cost(kept, kept + (12 + size) * values, kept + backward)

    def loss(self, head: Matrix, tokens: int) -> Cost:
        """The head and the cross entropy, with the whole of the last norm's output."""
        size, is_trained = self._size, self._run.recipe.full
        if (cap := self._run.config.final_logit_softcapping) or head.adapters:
            kept = 9 if self._kernels.prunes_products else 5
            each = Cost(kept + 4, 21 + size, 21) if cap else Cost(kept, 17 + size % 4, 17)
            return in_turn(self.linear(head, tokens), each.times(tokens * head.outputs))
        # Forward makes the gradients too, a chunk of tokens at a time.
        chunks = -(-tokens // max(_LEAST_CHUNK, _CHUNK_LOGITS // max(head.outputs, 1)))
        logits, x = -(-tokens // chunks) * head.outputs, tokens * head.inputs
        total = 4 * head.values * is_trained
        adding = size * head.values * is_trained * (size < 4)
        if chunks > 1:
            adding = total * (1 if self._kernels.accumulates else 2)
        forward = size * x + max(
            (17 + size) * logits + (total + size * x) * (chunks > 1),
            size * (logits + x) + total + max(adding, self.decoding(head)),
            total + (size + 4) * x,
        )
        kept = total + 4 * x
        return Cost(kept, forward, kept * (2 + size % 4 / 4))

    def routing(self, router: Matrix, tokens: int) -> Cost:
        scores, choices = tokens * router.outputs, self._run.config.num_experts_per_tok
        kept = 4 * tokens * router.inputs + 4 * scores
        return Cost(kept, kept + (4 + 12 * choices) * scores, kept + 12 * scores)

    def combination(self, values: float) -> Cost:
        """The weighted sum of each token's rows. `values` are those of the rows."""
        size = self._size
        each = Cost(size, 10, 26 + size) if self._kernels.has_combine else Cost(5, 25 - size, 13)
        return each.times(values)
