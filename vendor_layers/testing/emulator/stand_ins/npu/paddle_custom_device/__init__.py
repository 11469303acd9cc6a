"""A stand-in for the package that Ascend's Paddle plug-in installs."""

from . import npu

__all__ = ["npu"]
