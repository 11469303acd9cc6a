"""The gradients, and copies of them, that are on their way between the ranks."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence

from vendor_layers.core.sharding_levels import BUCKET_SIZE, GRADIENTS, PARAMETERS
from vendor_layers.finetuning.recipe import Execution
from vendor_layers.footprint.sharing import holders, is_cut
from vendor_layers.footprint.weights import Parameter
from vendor_layers.training.buckets import plan_buckets


class Reductions:
    """For one stage. `sections` are in the order of forward, and `owners` go with their parameters.

    Attributes:
        in_backward: For each section, the bytes that are under way during its backward.
        after: For each, the most when its gradients have been made and its activations are gone.
        in_step: The most that completing the gradients and sharing the new values need.
    """

    def __init__(
        self,
        execution: Execution,
        sections: Sequence[Sequence[Parameter]],
        owners: Sequence[int | None],
    ) -> None:
        self._execution, self._owners = execution, owners
        self._parameters = parameters = [*itertools.chain(*sections)]
        bounds = itertools.accumulate(map(len, sections), initial=0)
        self._sections = [range(*span) for span in itertools.pairwise(bounds)]
        self.in_backward, self.after = [0.0] * len(sections), [0.0] * len(sections)
        pairs = zip(parameters, owners, strict=True)
        self.in_step = max((p.bytes for p, owner in pairs if owner is not None), default=0)
        if execution.sharding in (GRADIENTS, PARAMETERS):
            self._scatter()
        elif execution.data > 1 or execution.context_parallel > 1:
            self._reduce_copies()

    def _reduce_copies(self) -> None:
        """A reducer copies each bucket as backward fills it, and keeps the copies until the step.

        On a pipeline it makes them all in the step. Under sharding, and for experts that the data
        ranks split, it copies one bucket at a time.
        """
        execution, parameters = self._execution, self._parameters
        early, later = [0] * len(parameters), [0] * len(parameters)
        for place, p in enumerate(parameters):
            is_apart = p.is_expert and execution.expert_parallel > 1
            has_copies = holders(execution, p) * execution.context_parallel > 1
            (later if is_apart or execution.sharding else early)[place] = (
                p.gradient_bytes * has_copies
            )
        from_here = [*itertools.accumulate(reversed(early), initial=0)][::-1]
        buckets = plan_buckets([p.bytes for p in parameters])
        for index, section in enumerate(self._sections) if execution.pipeline_parallel == 1 else ():
            begun = next((bucket.start for bucket in buckets if bucket.start >= section.stop), -1)
            self.in_backward[index] = from_here[begun]
        # Each early result is chosen by a mask of its own size.
        storing = max(n + n // p.itemsize for n, p in zip(early, parameters, strict=True))
        one_bucket = max(sum(later[bucket.start : bucket.stop]) for bucket in buckets)
        self.in_step = max(self.in_step, from_here[0] + storing, one_bucket + max(later))

    def _scatter(self) -> None:
        """Whole gradients gather until they fill a bucket, while the one before is reduced."""
        flying, waiting, bucket = 0.0, 0, []
        for index, section in reversed(list(enumerate(self._sections))):
            self.in_backward[index] = flying + waiting
            for place in reversed(section):
                p = self._parameters[place]
                if self._owners[place] is not None or (p.is_trained and is_cut(self._execution, p)):
                    bucket.append(place)
                    waiting += p.bytes
                    self.after[index] = max(self.after[index], flying + waiting)
                if bucket and (waiting >= BUCKET_SIZE * p.itemsize or place == 0):
                    flying, most = self._sending(bucket)
                    self.after[index], waiting, bucket = max(self.after[index], most), 0, []

    def _sending(self, bucket: Sequence[int]) -> tuple[float, float]:
        """The bytes that stay under way once it has begun, and the most while it begins."""
        flying = most = 0.0
        joined: dict[int, Counter[int | None]] = {}
        for p, owner in ((self._parameters[place], self._owners[place]) for place in bucket):
            ranks = holders(self._execution, p)
            if owner is None:
                flying += p.bytes * (1 + 1 / ranks)
            elif p.values >= BUCKET_SIZE:  # it goes alone, as an all-reduce of a copy
                flying, most = flying + p.bytes, max(most, p.bytes)
            else:
                joined.setdefault(ranks, Counter())[owner] += p.bytes
        for ranks, shares in joined.items():
            whole, longest = sum(shares.values()), max(shares.values())
            if ranks * longest < 2 * whole:  # each owner's share is padded to the longest
                flying += (ranks + 1) * longest
                most = max(most, 2 * whole + (ranks - 2) * longest)
            else:
                flying, most = flying + whole, max(most, 2 * whole)
        return flying, flying + most
