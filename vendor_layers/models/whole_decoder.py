"""Generation in which the backend runs the whole decoder, and the choice of when it may."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from paddle import Tensor, nn

from vendor_layers import mpu
from vendor_layers.backend import Decoder, DecoderWeights, Rotation
from vendor_layers.core.layout import Shard
from vendor_layers.layers.followers import followers
from vendor_layers.mesh import collectives
from vendor_layers.mesh.axes import EXPERT, PIPELINE, current_mesh
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.models.config import Config
from vendor_layers.models.description import describe
from vendor_layers.models.own_code import NeedsLayers
from vendor_layers.parallel.tensor.adapters import weight_shard
from vendor_layers.parallel.tensor.functional import note_use_as_head

_SUBJECT = "generate"


class CachedTexts:
    """Each text has a cache of its own, so none is padded, and one that ends costs no more."""

    def __init__(self, config: Config, decoder: Decoder, vocabulary: Shard | None) -> None:
        self._ropes, self._decoder, self._vocabulary = config.ropes, decoder, vocabulary
        self._angles = [rope.frequencies(config.head_width) for rope in config.ropes]
        self._caches: dict[int, Any] = {}

    def next_logits(
        self, texts: Sequence[list[int]], running: Sequence[int]
    ) -> tuple[Tensor, Sequence[int]]:
        caches, ids = {}, []
        for row in running:
            text, cache = texts[row], self._caches.get(row)
            # LongRoPE changes every position's angles when a text outgrows the short ones.
            is_new = cache is None or any(len(text) - 1 == r.long_after for r in self._ropes)
            caches[row] = self._new_cache(len(text)) if is_new else cache
            ids.append(text if is_new else text[-1:])
        self._caches = caches
        logits = self._decoder.extend(list(caches.values()), ids)
        if self._vocabulary is not None:
            logits = collectives.gather_features(logits, ParallelGroup().comm, self._vocabulary)
        return logits, range(len(running))

    def _new_cache(self, length: int) -> Any:
        pairs = zip(self._ropes, self._angles, strict=True)
        rotations = [
            Rotation(frequencies[int(length > rope.long_after)], factor)
            for rope, (frequencies, factor) in pairs
        ]
        return self._decoder.new_cache(rotations)


def _described(config: Config, decoder: nn.Layer, lm_head: nn.Layer | None) -> DecoderWeights:
    mesh = current_mesh()
    if mesh.size(PIPELINE) > 1:
        raise NeedsLayers("it is split into pipeline stages")
    if config.num_experts and mesh.size(EXPERT) > 1:
        raise NeedsLayers("its experts are shared out over ranks")
    if mpu.get_tp_y_world_size() > 1:
        raise NeedsLayers("it has 2-D layers")
    if followers:
        raise NeedsLayers("profile or record is following its layers")
    return describe(config, decoder, lm_head)


def cached_texts(config: Config, decoder: Any, lm_head: Any) -> CachedTexts | None:
    """None if the layers must be called. All the tensor ranks get the same answer."""
    peers = ParallelGroup()
    dispatcher, comm = peers.dispatcher, peers.comm if peers.degree > 1 else None
    if dispatcher.implementations["decoder"] is None:
        return None
    whole, reason = None, "the backend has refused the whole decoder"
    try:
        whole = dispatcher.attempt("decoder", _described(config, decoder, lm_head), comm)
    except NeedsLayers as why:
        reason = str(why)
    if comm is not None and peers.on_any_rank(whole is None, _SUBJECT) and whole is not None:
        whole, reason = None, "another tensor rank must call its layers"
    if whole is None:
        dispatcher.choices[_SUBJECT, "layer by layer", reason] += 1
        return None
    if lm_head is None:
        note_use_as_head(decoder.embed_tokens.weight)
    vocabulary = weight_shard(decoder.embed_tokens if lm_head is None else lm_head)
    return CachedTexts(config, whole, vocabulary if peers.degree > 1 else None)
