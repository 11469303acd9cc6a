"""Moving tensors between the host and the device, as PaddleFormers and flex checkpoints do it."""

from __future__ import annotations

import functools
import sys
from typing import Any

from paddle import Tensor

from vendor_layers.integrations.common import Function
from vendor_layers.patching.wrappers import around


@around
def cuda_wrapper(cuda: Function, self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Paddle uses it for "to this job's device" on every accelerator, and raises on the CPU."""
    return self if self.place.is_cpu_place() else self.cpu()


@around
def to_wrapper(to: Function, self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Unless told, Paddle only starts a copy to the host, which may then be read too early."""
    is_told = kwargs.keys() & {"blocking", "non_blocking"} or any(type(x) is bool for x in args)
    if not is_told and not self.place.is_cpu_place():
        kwargs["blocking"] = True
    return to(self, *args, **kwargs)


def device_name_wrapper(get_env_device: Function) -> Function:
    """LoRA's branch for the XPU raises while its module is imported, too early for a patch.

    So that one caller is not told the device. Its generic classes keep the vendor's products.
    """

    @functools.wraps(get_env_device)
    def device_name() -> str:
        caller = sys._getframe(1).f_code.co_name  # noqa: SLF001
        return "" if caller == "get_lora_layers" else get_env_device()

    return device_name
