"""The decoder's embedding, blocks and head, each as its parameters and the cost of a pass."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vendor_layers.footprint import targets
from vendor_layers.footprint.attention import attention
from vendor_layers.footprint.costs import Cost, in_turn
from vendor_layers.footprint.operations import Operations
from vendor_layers.footprint.run import Run, Share
from vendor_layers.footprint.targets import Target, Targets
from vendor_layers.footprint.weights import Matrix, Parameter, Weights

Matrices = Mapping[str, Matrix]


class Section(NamedTuple):
    parameters: Sequence[Parameter]
    cost: Cost


class Sections:
    """Those of a rank with this share, on any pipeline stage.

    Attributes:
        residual: The bytes of a block's input.
        inputs: Those of a micro-batch's ids, targets and rotary tables.
    """

    def __init__(self, run: Run, share: Share, chosen: Targets) -> None:
        self._run, self._share, self._chosen, self._config = run, share, chosen, run.config
        self._weights, self._operations = Weights(run, share), Operations(run)
        self._values = share.own_tokens * run.config.hidden_size
        self.residual = run.itemsize * self._values
        tables = 2 * run.itemsize * run.config.head_width * len(run.config.ropes)
        self.inputs = share.tokens * (2 * 8 + tables)
        is_split = run.execution.sequence_parallel and run.execution.tensor > 1
        self._given = share.own_tokens if is_split else None
        self._blocks: dict[object, Section] = {}

    def embedding(self) -> Section:
        table = self._weights.embedding(self._chosen.ends)
        return Section(table.parameters, self._operations.lookup(table, self._share.tokens))

    def head(self) -> Section:
        """With the last norm. A tied head is the embedding, or on a pipeline a copy of that."""
        config, operations = self._config, self._operations
        head = self._weights.head(self._chosen.ends)
        parameters: Sequence[Parameter] = head.parameters
        if config.tie_word_embeddings:
            has_copy = self._run.execution.pipeline_parallel > 1
            parameters = self.embedding().parameters if has_copy else ()
        cost = in_turn(operations.norm(self._values), operations.loss(head, self._share.tokens))
        return Section([self._weights.vector(config.hidden_size), *parameters], cost)

    def block(self, layer: int) -> Section:
        config = self._config
        window = config.windows[layer] if config.windows else None
        kind = targets.has_experts(config, layer), window, self._chosen.blocks[layer]
        if kind not in self._blocks:
            self._blocks[kind] = self._block(*kind)
        return self._blocks[kind]

    def _block(self, has_experts: bool, window: int | None, chosen: Sequence[Target]) -> Section:
        config, operations, x = self._config, self._operations, self.residual
        matrices = self._weights.block(has_experts, chosen)
        after = [operations.norm(self._values)] * bool(config.post_norms)
        after += [operations.dropout(self._values)] * bool(config.residual_dropout)
        tokens = self._share.tokens
        mlp = (
            self._mixture(matrices)
            if has_experts
            else self._mlp(matrices, targets.MLP, tokens, self._given)
        )
        cost = in_turn(
            operations.norm(self._values),
            in_turn(self._attention(matrices, window), *after).beside(forward=x),
            operations.norm(self._values, adds=True),
            in_turn(mlp, *after).beside(forward=2 * x),
        ).beside(backward=x)
        cost = cost.recomputed(x) if self._run.execution.recompute else cost
        return Section(self._weights.with_norms(matrices), cost)

    def _attention(self, matrices: Matrices, window: int | None) -> Cost:
        config, operations, tokens = self._config, self._operations, self._share.tokens
        qkv, rope = matrices[targets.QKV], config.ropes[-1 if window else 0]
        queries, keys, _ = (tokens * features for features in qkv.parts)
        fused = self._run.itemsize * tokens * qkv.outputs
        heads = [operations.norm(queries), operations.norm(keys)] * bool(config.qk_norm)
        heads += [operations.rotary(values, tokens, rope) for values in (queries, keys)]
        return in_turn(
            operations.linear(qkv, tokens, self._given),
            in_turn(*heads).beside(fused, fused),
            attention(self._run, self._share, window).beside(forward=fused),
            operations.linear(matrices[targets.OUTPUT], tokens).beside(forward=2 * fused),
        )

    def _mlp(self, matrices: Matrices, holder: str, tokens: float, given: int | None) -> Cost:
        operations = self._operations
        up, down = (matrices[f"{holder}.{leaf}"] for leaf in (targets.GATE_UP, targets.DOWN))
        return in_turn(
            operations.linear(up, tokens, given),
            operations.gate(tokens * down.inputs),
            operations.linear(down, tokens),
        )

    def _mixture(self, matrices: Matrices) -> Cost:
        """Every expert is taken to get as many tokens as any other."""
        config, operations, share = self._config, self._operations, self._share
        size, hidden, tokens = self._run.itemsize, config.hidden_size, share.tokens
        sent = tokens * config.num_experts_per_tok
        arrived = sent * self._run.execution.expert_parallel * share.experts / config.num_experts
        rows, travels = size * arrived * hidden, self._run.execution.expert_parallel > 1
        parts = [
            operations.routing(matrices[targets.ROUTER], tokens),
            Cost(1, 3, 3).times(rows * travels),
            self._mlp(matrices, targets.EXPERTS, arrived, None),
            operations.combination(sent * hidden).beside(forward=2 * rows * travels),
        ]
        if config.shared_expert_intermediate_size:
            shared = self._mlp(matrices, targets.SHARED, tokens, None)
            if size == 4 and self._run.recipe.full:  # its input is the router's
                shared = shared.plus(Cost(-4, -4, -4).times(tokens * hidden))
            gate = Cost(4, 16, 12).times(tokens * hidden)
            parts += [shared, gate.plus(Cost(4, 4, 4).times(tokens * hidden * (size < 4)))]
        return in_turn(*parts)
