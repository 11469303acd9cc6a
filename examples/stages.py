"""The example Llama as fleet's `PipelineLayer`. Each rank builds only its own stage.

Between stages travel the activations, the experts' balancing loss so far, and the rotary tables.
"""

from __future__ import annotations

import functools

import llama
import paddle
from llama import Config
from paddle import Tensor, nn
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer, SharedLayerDesc

from vendor_layers import mpu

Passed = tuple[Tensor, Tensor, Tensor, Tensor]


class Embedding(nn.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, self.place, self.layer = config, "embed_tokens", llama.new_embedding(config)

    @property
    def weight(self) -> Tensor:
        return self.layer.weight

    def forward(self, ids: Tensor) -> Passed:
        x, cos, sin = llama.embed(self.config, self.layer, ids)
        return x, paddle.zeros([], "float32"), cos, sin

    def as_head(self, passed: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        return llama.logits_of(self.config, passed[0], self.weight), passed[1]


class Block(nn.Layer):
    def __init__(self, config: Config, index: int) -> None:
        super().__init__()
        self.config, self.place, self.layer = config, f"layers.{index}", llama.Block(config)

    def forward(self, passed: Passed) -> Passed:
        return *llama.through(self.config, self.layer, *passed), *passed[2:]


class Norm(nn.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.place, self.layer = "norm", llama.new_norm(config)

    def forward(self, passed: Passed) -> tuple[Tensor, Tensor]:
        return self.layer(passed[0]), passed[1]


def _loss(config: Config, passed: tuple[Tensor, Tensor], targets: Tensor) -> Tensor:
    return llama.loss_of(config, *passed, targets)


class StagedLlama(PipelineLayer):
    """The head is tied to the embedding."""

    def __init__(self, config: Config, virtual_stages: int = 1) -> None:
        layers = [
            SharedLayerDesc("embedding", Embedding, config=config),
            *(LayerDesc(Block, config, index) for index in range(config.num_hidden_layers)),
            LayerDesc(Norm, config),
            SharedLayerDesc("embedding", Embedding, Embedding.as_head, config=config),
        ]
        stages = mpu.get_pipeline_model_parallel_world_size()
        by_blocks = config.num_hidden_layers >= stages or virtual_stages > 1
        super().__init__(
            layers,
            stages,
            loss_fn=functools.partial(_loss, config),
            seg_method="layer:Block" if by_blocks else "uniform",
            num_virtual_pipeline_stages=virtual_stages,
        )

    def under_llamas_names(self) -> nn.Layer:
        """This stage's layers, so that its checkpoints are those of `llama.Llama`."""
        parts = (part for part in self.sublayers() if isinstance(part, Embedding | Block | Norm))
        return nn.LayerDict({f"model.{part.place}": part.layer for part in parts})
