"""A whole decoder as plain data, for a backend that can run one without Python. No Paddle.

All sizes are this rank's, and none is 0. The core has checked that the shapes fit together.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import numpy as np
    from paddle import Tensor


class LowRank(NamedTuple):
    """An adapter, which adds `scale * x @ down @ up` to the outputs from `first_output` on."""

    down: Tensor
    up: Tensor
    scale: float
    first_output: int = 0


class LinearMap(NamedTuple):
    """`x @ weight + bias`, and the adapters' changes. For experts, each matrix is a stack of them.

    Attributes:
        weight: `[inputs, outputs]`, or the reverse if `transposed`. It holds values, or codes as
            `ops.quantized_matmul` takes them, with their `scales` and `starts`. The int8 and NF4
            codes of a product are always `transposed`, and a stack has one set of `starts`.
    """

    weight: Tensor
    inputs: int
    outputs: int
    transposed: bool = False
    scales: Tensor | None = None
    starts: Tensor | None = None
    bias: Tensor | None = None
    adapters: Sequence[LowRank] = ()


class Norm(NamedTuple):
    """An RMS norm that multiplies by `offset + weight`."""

    weight: Tensor
    epsilon: float
    offset: float = 0.0


class GatedMlp(NamedTuple):
    """`down(activation(gate) * up)`, where `activation` is "silu", "gelu" or "gelu_tanh"."""

    gate_up: LinearMap
    down: LinearMap
    activation: str = "silu"


class Experts(NamedTuple):
    """Each token's `top_k` experts, weighed by the softmax of the router's scores.

    Attributes:
        normalize: Scale the chosen weights to add up to 1.
        shared, shared_gate: An MLP whose output is added, times the sigmoid of that one score.
    """

    router: LinearMap
    stack: GatedMlp
    top_k: int
    normalize: bool
    shared: GatedMlp | None = None
    shared_gate: LinearMap | None = None


class DecoderBlock(NamedTuple):
    """Causal attention and then an MLP. Each takes a norm of the residual, and is added to it.

    Attributes:
        qkv: Gives the query heads, then the key heads, then the value heads.
        scale: Of attention's scores.
        window: How many keys a query sees, or None for all.
        rotation: Which of a text's rotations the queries and keys take, after their own norms.
        interleaved: It rotates neighbours, and not feature `i` with `i + len(frequencies)`.
        attention_output_norm, mlp_output_norm: They come before the sum with the residual.
    """

    attention_norm: Norm
    qkv: LinearMap
    output: LinearMap
    mlp_norm: Norm
    mlp: GatedMlp | Experts
    scale: float
    window: int | None = None
    rotation: int = 0
    interleaved: bool = False
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    attention_output_norm: Norm | None = None
    mlp_output_norm: Norm | None = None


class DecoderWeights(NamedTuple):
    """An embedding, at least one block, a norm and an output head.

    Under tensor parallelism, the embedding, attention and the MLPs give partial sums, which the
    backend must add up over the ranks. Only one rank has the biases of those sums.

    Attributes:
        embedding: Its `inputs` rows are those of the ids from `first_id` on. It gives zeros for
            any other id, and its result is multiplied by `embedding_scale`.
        logit_cap: Unless it is 0, the logits become `cap * tanh(logits / cap)`.
    """

    embedding: LinearMap
    blocks: Sequence[DecoderBlock]
    norm: Norm
    head: LinearMap
    heads: int
    key_heads: int
    head_width: int
    first_id: int = 0
    embedding_scale: float = 1.0
    logit_cap: float = 0.0


class Rotation(NamedTuple):
    """A head's first pairs of features turn by `position * frequencies`, and grow by `factor`."""

    frequencies: np.ndarray
    factor: float = 1.0


class Decoder:
    """What `Backend.decoder` returns. It serves one call of `generate`, in one thread.

    It must read the weights where they are, and keep that memory alive.
    """

    def new_cache(self, rotations: Sequence[Rotation]) -> Any:
        """An empty cache of keys and values for one text. Every text has as many rotations."""
        raise NotImplementedError

    def extend(self, caches: Sequence[Any], ids: Sequence[Sequence[int]]) -> Tensor:
        """Append one or more ids to each text. Return this rank's logits for the token after each.

        They are float32 `[len(caches), head.outputs]`, and the caller may change them. With int8
        or NF4 weights, a product may round its inputs block by block, within float16's tolerance.
        """
        raise NotImplementedError
