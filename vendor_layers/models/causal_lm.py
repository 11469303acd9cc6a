"""The one decoder that every family is, with its head and its loss."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import paddle
from paddle import Tensor, nn

from vendor_layers import mpu, ops
from vendor_layers.decoding import Replay
from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.layers import layer_class
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.mesh.random import seeded_for_layer, weight_stream
from vendor_layers.models import generation, inputs
from vendor_layers.models.block import Block, balancing_loss
from vendor_layers.models.config import ACTIVATIONS, Config
from vendor_layers.models.inputs import IGNORED, Inputs
from vendor_layers.models.layout import ActivationLayout
from vendor_layers.models.own_code import has_own_hook
from vendor_layers.models.sampling import Sampling
from vendor_layers.models.stages import Chunk, Passed, Stages, Step
from vendor_layers.models.whole_decoder import cached_texts
from vendor_layers.paddle_internals.runs import run_of
from vendor_layers.parallel.tensor.adapters import adapters_of
from vendor_layers.resolver import resolve
from vendor_layers.tensors.dtypes import widened
from vendor_layers.training import portions


class Decoder(nn.Layer):
    """All but the head. A part that another pipeline stage holds is None, or an empty layer."""

    def __init__(self, layout: ActivationLayout, chunks: Sequence[Chunk], seed: int) -> None:
        super().__init__()
        config, self.layout = layout.config, layout
        is_first, is_last = chunks[0].is_first, chunks[-1].is_last
        self.embed_tokens: Any = None
        if is_first or (is_last and config.tie_word_embeddings):
            with seeded_for_layer(seed):
                sizes = config.vocab_size, config.hidden_size
                self.embed_tokens = layer_class("VocabParallelEmbedding")(
                    *sizes, layout.initializer()
                )
        self.layers = nn.LayerList()
        for index in range(config.num_hidden_layers):
            with seeded_for_layer(seed + 1 + index):
                is_here = any(index in chunk.layers for chunk in chunks)
                self.layers.append(Block(layout, index) if is_here else nn.Identity())
        self.norm: Any = layout.norm() if is_last else None

    def embed(self, ids: Tensor) -> Tensor:
        config, ids = self.layout.config, self.layout.in_order(ids)
        x, pad = self.embed_tokens(ids), config.pad_token_id
        if x.element_size() == 2 and resolve().device == "cpu":
            raise UnsupportedError(
                "This model has been cast to 16 bits, in which Paddle cannot compute on the CPU. "
                'Keep it in float32, or load it with quantize="bfloat16".'
            )
        if (
            pad is not None
            and paddle.is_grad_enabled()
            and not self.embed_tokens.weight.stop_gradient
        ):
            is_pad = (
                (ids == pad % config.vocab_size).astype("float32").unsqueeze(-1).astype(x.dtype)
            )
            x = x * (1 - is_pad) + x.detach() * is_pad
        return self.layout.scatter(x if config.embedding_scale == 1 else x * config.embedding_scale)

    def blocks(
        self,
        layers: range,
        passed: Passed,
        tables: Sequence[tuple[Tensor, Tensor]],
        caches: Sequence[ops.KeyValueCache] | None,
        hidden: Mapping[str, Tensor],
        recompute: bool = False,
    ) -> Passed:
        """These blocks. `passed` is the activations, and then any routers' totals so far."""
        x, *totals = passed
        for index in layers:
            block = self.layers[index]
            arguments = x, *tables[block.self_attn.rope_index], caches[index] if caches else None
            if recompute:
                x, own = mpu.checkpoint(_through, block, *arguments, **hidden)
            else:
                x, own = _through(block, *arguments, **hidden)
            if own is not None:
                totals = [totals[0] + own if totals else own]
        return x, *totals


def _through(block: Block, *arguments: Any, **hidden: Tensor) -> tuple[Tensor, Tensor | None]:
    x, totals = block(*arguments, **hidden)
    return x, None if totals is None else totals.values


class CausalLM(nn.Layer):
    """A decoder with new weights, split over the current mesh. `from_pretrained` gives one too.

    Every rank that holds a part of one copy of the model makes the same calls with the same whole
    rows, and gets the same whole result.

    Args:
        sequence_parallel: Split the tokens over the tensor ranks between the blocks.
        recompute: Keep only each block's input for backward.

    Attributes:
        config, recompute: As given.
        folder: Where `from_pretrained` found the model, or None.
        generation_config: The defaults of `generate`, with the keys of `generation_config.json`.
    """

    def __init__(
        self, config: Config, *, sequence_parallel: bool = False, recompute: bool = False
    ) -> None:
        resolve()  # first, since it may move Paddle to another device
        super().__init__()
        if not isinstance(config, Config):
            raise UsageError(f"CausalLM takes a models.Config, not {type(config).__name__}.")
        self.config, self.recompute = config, recompute
        self.folder: Path | None = None
        self.generation_config: dict[str, Any] = {}
        self._layout = ActivationLayout.on_this_mesh(config, sequence_parallel)
        self._stages = Stages.on_this_mesh(config.num_hidden_layers)
        self._tensor_place = _tensor_place()
        self._replay: Replay | None = None
        self._wide_dtype = "float64" if paddle.get_default_dtype() == "float64" else "float32"
        with weight_stream():  # each part then starts alike, whichever stage holds it
            seed = int(paddle.rand([1], "float32").item() * 2**24)
        self.model = Decoder(self._layout, self._stages.chunks, seed)
        self.lm_head: Any = None
        if config.tie_word_embeddings:
            self._stages.tie(self.model.embed_tokens and self.model.embed_tokens.weight)
        elif self._stages.chunks[-1].is_last:
            with seeded_for_layer(seed + 1 + config.num_hidden_layers):
                sizes = config.hidden_size, config.vocab_size
                self.lm_head = layer_class("ColumnParallelLinear")(
                    *sizes, self._layout.initializer(), has_bias=False, gather_output=False
                )

    def forward(self, ids: Any, labels: Any = None, *, segment_ids: Any = None) -> Tensor:
        """The logits `[batch, sequence, vocabulary]`, or with `labels` the mean loss.

        Args:
            ids: Integers `[batch, sequence]`: a tensor, an array or lists.
            labels: Of the same shape, and **not shifted**, as in transformers: position `i` is
                scored on `labels[:, i + 1]`. A label of -100 does not count. With none that
                counts, the loss is 0.
            segment_ids: Of the same shape, for packed rows. Each run of equal values is treated as
                a row of its own, so its first label does not count.
        """
        given = inputs.of_rows(self.config, ids, labels, segment_ids)
        if labels is None:
            shape = [len(ids), len(ids[0]), self.config.vocab_size]
            return self._run(given, partial(self._whole_logits, given), shape)
        return self._run(given, partial(self._loss, given, _reciprocal(given.count), 1.0), [])

    def loss_sum(self, ids: Any, labels: Any, *, segment_ids: Any = None) -> tuple[Tensor, Tensor]:
        """The sum of the counted tokens' losses and their number, as scalars, for a mean of yours.

        It takes what the model does, and leaves out the experts' balancing loss.
        """
        given = self._labelled(ids, labels, segment_ids)
        return self._run(given, partial(self._loss, given, 1.0, 0.0), []), given.count

    def forward_backward(self, batches: Iterable[Sequence[Any]], scaler: Any = None) -> Tensor:
        """Add one step's gradients to the parameters', and return its loss. All ranks call this.

        The loss is the mean over all the counted tokens of all data ranks' micro-batches. On a
        pipeline, the stages work on different micro-batches at once.

        Args:
            batches: This data rank's micro-batches, each `(ids, labels)` or
                `(ids, labels, segment_ids)`. Their shapes may differ.
            scaler: A `GradScaler`, by which to scale the loss for backward.
        """
        batches = list(batches)
        if not batches or not all(isinstance(b, tuple | list) and 1 < len(b) < 4 for b in batches):
            raise UsageError(
                "forward_backward takes a list of micro-batches, each (ids, labels) or "
                "(ids, labels, segment_ids)."
            )
        parts, ranks = (
            [self._labelled(*batch) for batch in batches],
            mpu.get_data_parallel_world_size(),
        )
        count = _over_data_ranks(paddle.stack([part.count for part in parts]).sum())
        shares = _reciprocal(count) * ranks, 1 / len(parts)  # the step averages over the ranks
        steps = [self._step(part, partial(self._loss, part, *shares)) for part in parts]
        loss = self._stages.train(self, steps, self._wide_dtype, scaler)
        return _over_data_ranks(loss) * (1 / ranks)

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int | None = None,
        *,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        seed: int | None = None,
        stop_tokens: Iterable[int] | None = None,
        on_token: Callable[[int, int], object] | None = None,
    ) -> list[list[int]]:
        """The new ids of each prompt, with the stop token that ended them, if one did.

        The prompts run as one batch, and each gets the answer that it would get alone. What is
        left out follows `generation_config`.

        Args:
            prompts: Lists of ids, of any lengths.
            temperature: 0 takes the likeliest token.
            top_p, top_k: Draw from the likeliest tokens only. 1 and 0 set no limit.
            seed: Makes the draws repeatable.
            stop_tokens: In place of the model's end tokens. Give `[]` to go on to the limit.
            on_token: Is called with the prompt's index and each new id, as it is chosen.
        """
        options = max_new_tokens, temperature, top_p, top_k, seed, stop_tokens
        sampling = Sampling.of(self.generation_config, *options)
        if (whole := cached_texts(self.config, self.model, self.lm_head)) is not None:
            with paddle.no_grad():
                return generation.generate(self.config, whole, prompts, sampling, on_token)
        modes = [(layer, layer.training) for layer in self.sublayers(include_self=True)]
        try:
            for layer, _ in modes:
                layer.training = False
            with paddle.no_grad(), portions.generating(self.parameters()):
                score = partial(self._next_logits, self._replayed_blocks())
                padded = generation.PaddedTexts(self.config, score)
                return generation.generate(self.config, padded, prompts, sampling, on_token)
        finally:
            for layer, was_training in modes:
                layer.training = was_training

    def _pipeline_places(self) -> dict[nn.Layer, int]:
        """For `record`: the number of each layer's chunk. The model itself ends after them all."""
        if mpu.get_pipeline_model_parallel_world_size() == 1:
            return {}
        decoder, places = self.model, {self: self.config.num_hidden_layers + 2}
        for chunk in self._stages.chunks:
            layers = [decoder.layers[index] for index in chunk.layers]
            layers += [decoder.embed_tokens] * chunk.is_first
            layers += [decoder.norm, self.lm_head] * chunk.is_last
            places |= {layer: chunk.number for layer in layers if layer is not None}
        return places

    def _labelled(self, ids: Any, labels: Any, segment_ids: Any = None) -> Inputs:
        if labels is None:
            raise UsageError("A loss needs labels. To learn every token, pass the ids again.")
        return inputs.of_rows(self.config, ids, labels, segment_ids)

    def _require_its_mesh(self) -> None:
        """The blocks keep their group, but the head and the loss would take the current one."""
        (rank, degree), now = self._tensor_place, _tensor_place()
        if degree > 1 and now != self._tensor_place:
            raise UsageError(
                f"This model was built for tensor rank {rank} of {degree}, but this process is now "
                f"rank {now[0]} of {now[1]}. Keep its mesh while you use it, or save it and load "
                "it on the new one."
            )

    def _step(self, given: Inputs, head: Callable[..., Tensor], blocks: Any = None) -> Step:
        self._require_its_mesh()
        decoder, recompute = self.model, self.recompute and paddle.is_grad_enabled()
        hidden = given.hidden
        if given.is_real is not None:
            hidden = hidden | {"token_mask": self._layout.own_tokens(given.is_real)}

        def step(chunk: Chunk, passed: Passed) -> Passed:
            passed = (decoder.embed(given.ids),) if chunk.is_first else passed
            arguments = chunk.layers, passed, given.tables, given.caches, hidden, recompute
            passed = (blocks or decoder.blocks)(*arguments)
            if not chunk.is_last:
                return passed
            return (head(self._layout.gather(decoder.norm(passed[0])), *passed[1:]),)

        return step

    def _run(
        self, given: Inputs, head: Callable[..., Tensor], shape: list[int], blocks: Any = None
    ) -> Tensor:
        return self._stages.run(self, self._step(given, head, blocks), shape, self._wide_dtype)

    def _head_weight(self) -> Tensor:
        return (self.model.embed_tokens if self.lm_head is None else self.lm_head).weight

    def _must_call_head(self) -> bool:
        """Whether it may do more than multiply by its weight. The tensor ranks answer alike."""
        if (head := self.lm_head) is None:
            return False
        if adapters_of(head) or getattr(head, "bias", None) is not None:
            return True
        peers, is_changed = ParallelGroup(), has_own_hook(head) or "forward" in vars(head)
        return peers.on_any_rank(is_changed, "the output head") if peers.degree > 1 else is_changed

    def _logits(self, hidden: Tensor, whole: bool) -> Tensor:
        """Of the whole vocabulary, or of this rank's share."""
        if self._must_call_head():
            logits = self.lm_head(hidden)
            logits = mpu.gather_from_tensor_model_parallel_region(logits) if whole else logits
        else:
            logits = mpu.parallel_matmul(
                hidden, self._head_weight(), self.lm_head is None, not whole
            )
        logits, cap = widened(logits), self.config.final_logit_softcapping
        return paddle.tanh(logits * (1 / cap)) * cap if cap else logits

    def _whole_logits(self, given: Inputs, hidden: Tensor, *totals: Tensor) -> Tensor:
        logits = self._layout.by_row(self._logits(hidden, whole=True), len(given.ids))
        group = mpu.get_context_parallel_group()
        logits = mpu.gather_from_sequence_parallel_region(logits.transpose([1, 0, 2]), False, group)
        return logits.transpose([1, 0, 2])

    def _loss(
        self, given: Inputs, per_token: Any, of_balance: float, hidden: Tensor, *totals: Tensor
    ) -> Tensor:
        config, targets = self.config, self._layout.in_order(given.targets)
        if config.final_logit_softcapping or self._must_call_head():
            logits = self._logits(hidden, whole=False)
            total = mpu.vocab_parallel_cross_entropy(logits, targets, ignore_index=IGNORED).sum()
        else:
            weight, is_tied = self._head_weight(), self.lm_head is None
            total = mpu.linear_cross_entropy(hidden, weight, targets, is_tied, reduction="sum")
        total = mpu.reduce_from_tensor_model_parallel_region(
            total, mpu.get_context_parallel_group()
        )
        loss = total * (
            per_token.astype(total.dtype) if isinstance(per_token, Tensor) else per_token
        )
        if totals and of_balance:
            balance = balancing_loss(totals[0], config.num_experts_per_tok)
            loss = loss + balance * (config.router_aux_loss_coef * of_balance)
        return loss

    def _next_logits(self, replay: Replay | None, given: Inputs) -> Tensor:
        batch, tokens = given.ids.shape

        def head(hidden: Tensor, *totals: Tensor) -> Tensor:
            return self._logits(self._layout.by_row(hidden, batch)[:, -1], whole=True)

        blocks = replay if tokens == 1 and not given.hidden else None
        return self._run(given, head, [batch, self.config.vocab_size], blocks)

    def _replayed_blocks(self) -> Replay | None:
        """None for a model that `Replay` would refuse, with a warning that nobody could act on."""
        config = self.config
        if (
            any((config.num_experts, config.norm_offset, self._layout.splits_activations))
            or ACTIVATIONS[config.hidden_act] is not None
            or any(rope.fraction != 1 for rope in config.ropes)
            or len(self._stages.chunks) > 1
            or any(run_of(p) is not None for p in self.parameters())
            or any(p.dtype != paddle.float32 for p in self.parameters() if p.ndim == 1)
            or any(map(adapters_of, self.model.layers.sublayers()))
        ):
            return None
        if self._replay is None or self._replay.function != self.model.blocks:
            self._replay = Replay(self.model.blocks, self.model)  # it serves later calls too
        return self._replay


def _tensor_place() -> tuple[int, int]:
    return mpu.get_tensor_model_parallel_rank(), mpu.get_tensor_model_parallel_world_size()


def _reciprocal(count: Tensor) -> Tensor:
    return paddle.ones_like(count) / count.clip(min=1)  # Ascend divides no number


def _over_data_ranks(x: Tensor) -> Tensor:
    if mpu.get_data_parallel_world_size() == 1:
        return x
    return mpu.reduce_from_tensor_model_parallel_region(x, mpu.get_data_parallel_group())
