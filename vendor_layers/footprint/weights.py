"""The parameters that one rank holds of the decoder in `models`."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vendor_layers.core import quant_formats
from vendor_layers.footprint import targets
from vendor_layers.footprint.run import Run, Share
from vendor_layers.footprint.targets import Target


class Parameter(NamedTuple):
    values: int
    itemsize: int
    is_trained: bool
    is_expert: bool = False
    is_quantized: bool = False

    @property
    def bytes(self) -> int:
        return self.values * self.itemsize

    @property
    def gradient_bytes(self) -> int:
        return self.bytes * self.is_trained

    @property
    def state_bytes(self) -> int:
        """AdamW's two moments, and for 16 bits a master weight, all in float32."""
        return self.values * (8 if self.itemsize == 4 else 12) * self.is_trained


class Matrix(NamedTuple):
    """A rank's shard of a weight, with its bias and its adapters.

    Attributes:
        parts: The output features of each fused part.
        experts: How many of them it is a stack of, or None for one matrix.
        codes: The form in which it is quantised, if it is.
        adapters: The rank and the output features of each.
    """

    inputs: int
    parts: tuple[int, ...]
    experts: int | None
    has_bias: bool
    codes: str | None
    adapters: tuple[tuple[int, int], ...]
    parameters: tuple[Parameter, ...]

    @property
    def outputs(self) -> int:
        return sum(self.parts)

    @property
    def values(self) -> int:
        """Of one matrix."""
        return self.inputs * self.outputs

    @property
    def adapter_rank(self) -> int:
        return sum(rank for rank, _ in self.adapters)


class Weights:
    """Makes the parameters for one share. They are named as in `targets`."""

    def __init__(self, run: Run, share: Share) -> None:
        self._run, self._share, self._config = run, share, run.config

    def vector(self, size: int) -> Parameter:
        return Parameter(size, self._run.itemsize, self._run.recipe.full)

    def embedding(self, chosen: Sequence[Target]) -> Matrix:
        sizes = self._share.vocabulary, [self._config.hidden_size]
        return self._matrix(targets.EMBEDDING, chosen, *sizes)

    def head(self, chosen: Sequence[Target]) -> Matrix:
        sizes = self._config.hidden_size, [self._share.vocabulary]
        return self._matrix(targets.HEAD, chosen, *sizes)

    def with_norms(self, block: Mapping[str, Matrix]) -> list[Parameter]:
        """All the parameters of a block, in the model's order."""
        config, norm = self._config, self.vector(self._config.hidden_size)
        qkv, output, *others = (matrix.parameters for matrix in block.values())
        norms = [self.vector(config.head_width)] * (2 * bool(config.qk_norm))
        norms += [norm] * (3 if config.post_norms else 1)
        return [norm, *qkv, *output, *norms, *itertools.chain(*others)]

    def block(self, has_experts: bool, chosen: Sequence[Target]) -> dict[str, Matrix]:
        config, share, hidden = self._config, self._share, self._config.hidden_size
        queries, keys = share.heads * config.head_width, share.kv_heads * config.head_width
        found: dict[str, Matrix] = {}

        def column(name: str, parts: list[int], has_bias: bool = False) -> None:
            found[name] = self._matrix(name, chosen, hidden, parts, has_bias)

        def row(name: str, inputs: int, whole: int, has_bias: bool = False) -> None:
            found[name] = self._matrix(name, chosen, inputs, [hidden], has_bias, whole)

        def gated(holder: str, inner: int, whole: int, has_bias: bool = False) -> None:
            column(f"{holder}.{targets.GATE_UP}", [inner, inner], has_bias)
            row(f"{holder}.{targets.DOWN}", inner, whole, has_bias)

        column(targets.QKV, [queries, keys, keys], config.qkv_bias)
        row(targets.OUTPUT, queries, config.num_attention_heads * config.head_width, config.o_bias)
        if not has_experts:
            gated(targets.MLP, share.inner, config.intermediate_size, config.mlp_bias)
            return found
        column(targets.ROUTER, [config.num_experts])
        gated(targets.EXPERTS, share.expert_inner, self._run.expert_width)
        if config.shared_expert_intermediate_size:
            gated(targets.SHARED, share.shared_inner, config.shared_expert_intermediate_size)
            column(targets.SHARED_GATE, [1])
        return found

    def _matrix(
        self,
        name: str,
        chosen: Sequence[Target],
        inputs: int,
        parts: Sequence[int],
        has_bias: bool = False,
        whole_inputs: int | None = None,
    ) -> Matrix:
        recipe, outputs = self._run.recipe, sum(parts)
        experts = self._share.experts if name.startswith(f"{targets.EXPERTS}.") else None
        codes = None if name in (targets.ROUTER, targets.SHARED_GATE) else recipe.quantize
        if codes is None:
            held = [self.vector(inputs * outputs)]
        elif name == targets.EMBEDDING:  # which has scales for each token
            held = _encoded(codes, inputs, outputs, outputs)
        else:
            held = _encoded(codes, outputs, inputs, whole_inputs or inputs)
        held += [self.vector(outputs)] * bool(has_bias)
        adapters = tuple(
            (target.rank, outputs if target.part is None else parts[target.part])
            for target in chosen
            if target.weight == name
        )
        held += [Parameter(rank * n, 4, True) for rank, out in adapters for n in (inputs, out)]
        if experts is not None:
            held = [one._replace(values=one.values * experts, is_expert=True) for one in held]
        return Matrix(inputs, tuple(parts), experts, bool(has_bias), codes, adapters, tuple(held))


def _encoded(kind: str, rows: int, width: int, whole_width: int) -> list[Parameter]:
    """A rank has the scales of its whole rows, even if it has only some of their codes."""
    if kind == quant_formats.BFLOAT16:
        return [Parameter(rows * width, 2, False, is_quantized=True)]
    codes = rows * ((width + 1) // 2 if kind == quant_formats.NF4 else width)
    scales = rows * quant_formats.scales_in_a_row(kind, whole_width)
    return [Parameter(*form, False, is_quantized=True) for form in ((scales, 4), (codes, 1))]
