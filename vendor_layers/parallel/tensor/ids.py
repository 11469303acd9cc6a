"""Refuses ids outside the vocabulary, which Paddle's kernels would read past the table for."""

from __future__ import annotations

import paddle
from paddle import Tensor

from vendor_layers.errors import UsageError
from vendor_layers.tensors.deferred import pending_checks
from vendor_layers.tensors.dtypes import dtype_name


def check_ids(
    ids: Tensor, count: int, what: str, ignored: int | None = None, is_training: bool = False
) -> Tensor | None:
    """In training on an accelerator, the error comes before the next update instead of now.

    Then this returns a float32 term for the result: NaN for each wrong id, and 0 for the others.
    """
    if ids.dtype not in (paddle.int32, paddle.int64):
        raise UsageError(f"Each {what} must be int32 or int64, not {dtype_name(ids.dtype)}.")

    def complaint(wrong_id: int) -> UsageError:
        unless = "" if ignored is None else f", or ignore_index ({ignored})"
        return UsageError(
            f"The {what} {wrong_id} is out of range: it must be from 0 to {count - 1}{unless}. "
            "Check that the tokenizer matches the model's vocabulary."
        )

    if not (is_training and pending_checks.may_defer(ids)) or 0 in ids.shape:
        values = ids.numpy()
        wrong = values[((values < 0) | (values >= count)) & (values != ignored)]
        if wrong.size:
            raise complaint(wrong[0])
        return None
    ids = ids.detach().astype("int64")
    is_wrong = (ids < 0) | (ids >= count)
    is_wrong = is_wrong if ignored is None else is_wrong & (ids != ignored)
    flags = is_wrong.astype("int64")
    wrong = ids * flags
    # An MLU has no minimum or negation of int64.
    evidence = paddle.stack([flags.max(), wrong.max(), (paddle.zeros_like(wrong) - wrong).max()])
    pending_checks.add(
        (what, count), evidence, lambda found: complaint(max(found[1], 0) or -found[2])
    )
    is_right = (~is_wrong).astype("float32")
    return paddle.zeros_like(is_right) / is_right
