"""What a part of the model needs in forward and backward, and how the parts add up."""

from __future__ import annotations

from typing import NamedTuple


class Cost(NamedTuple):
    """In bytes, above what the parts before it keep.

    Attributes:
        kept: From its forward until its backward.
        forward: The most during forward, with its inputs, its outputs and `kept`.
        backward: The most during backward, with `kept` and the gradients that come and go.
    """

    kept: float = 0
    forward: float = 0
    backward: float = 0

    def beside(self, forward: float = 0, backward: float = 0) -> Cost:
        """While other tensors are alive, such as the residual stream or its gradient."""
        return Cost(self.kept, self.forward + forward, self.backward + backward)

    def times(self, count: float) -> Cost:
        """From the bytes for one value to those for `count`."""
        return Cost(self.kept * count, self.forward * count, self.backward * count)

    def plus(self, other: Cost) -> Cost:
        """Of two terms of one operation, which peak together."""
        return Cost(*(a + b for a, b in zip(self, other, strict=True)))

    def recomputed(self, inputs: float) -> Cost:
        """Only `inputs` stay. The rest is made again beside a gradient of their size."""
        return Cost(inputs, self.forward, max(self.forward, self.backward) + inputs)


def in_turn(*parts: Cost) -> Cost:
    """Forward runs them in this order, and backward in reverse."""
    kept = forward = backward = 0.0
    for part in parts:
        forward, backward = max(forward, kept + part.forward), max(backward, kept + part.backward)
        kept += part.kept
    return Cost(kept, forward, backward)
