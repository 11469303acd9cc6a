"""The variables that put a rank on an emulated device.

Nothing here imports Paddle: a plug-in has to be in the environment before Paddle loads.
"""

from __future__ import annotations

import functools
import itertools
import os
import re
import sys
from collections.abc import Mapping

from vendor_layers.core import settings
from vendor_layers.core.byte_sizes import parse_size
from vendor_layers.errors import UsageError
from vendor_layers.launch.variables import Emulation
from vendor_layers.testing.emulator.build import EMULATOR, plugin_folder

_STAND_INS = EMULATOR / "stand_ins"
_MAX_DEVICES = 64
# Names that Paddle or VENDOR_LAYERS_DEVICE would not read as a plug-in's type.
_RESERVED = re.compile(r"auto|cpu|cuda|rocm|dcu|ipu|(gpu|xpu).*")
# Each emulated type, and what else people call its vendor, its chips and their software.
_VENDORS = {
    "npu": ("npu", "ascend", "huawei", "shengteng", "atlas", "cann", "hccl", "910", "310", "950"),
    "xpu": ("xpu", "kunlun", "baidu", "p800"),
    "mlu": ("mlu", "cambricon", "hanwuji", "siyuan"),
    "sdaa": ("sdaa", "tecorigin", "teco", "taichu"),
    "gcu": ("gcu", "enflame", "suiyuan"),
}
_NOT_EMULATED: tuple[str, ...] = ("cpu", "gpu", "cuda", "nvidia", "a100", "h100", "amd", "rocm")
_NOT_EMULATED += ("dcu", "hygon", "ipu", "graphcore", "tpu", "hpu", "intel", "habana", "gaudi")
_NOT_EMULATED += ("mps", "apple", "iluvatar", "metax", "biren", "musa", "mthreads", "trainium")
_SHORT = 5  # letters; a shorter word turns up inside others by chance


def environment(device: str, device_count: int) -> dict[str, str]:
    """The variables that give a new Python process `device_count` emulated devices.

    `device` is "npu", "xpu", "mlu", "sdaa" or "gcu" (a plug-in with the vendor's kernels and
    operators) or a type of your own (a plug-in alone). A name that
    reads like a vendor's is refused, unless an installed backend has it.
    `device_count` must exceed the highest device index in use. The first call
    compiles the plug-in, and raises BackendError if it cannot.
    """
    device = _device_type(device)
    if type(device_count) is not int or not 1 <= device_count <= _MAX_DEVICES:
        raise UsageError(
            f"Cannot emulate {device_count!r} devices. "
            f"Give a whole number from 1 to {_MAX_DEVICES}."
        )
    settings.timeout()  # The plug-in reads it too, but has no good way to refuse a bad value.
    settings.emulated_card_size()  # likewise
    variables = {
        "VENDOR_LAYERS_EMULATED": device,
        "VENDOR_LAYERS_EMULATED_COUNT": str(device_count),
        "GLOO_SOCKET_IFNAME": "lo",
        "CUSTOM_DEVICE_ROOT": str(plugin_folder()),
        # The plug-in then sees each tensor come and go, as its check for missing waits needs.
        "FLAGS_free_idle_chunk": "1",
    }
    if device == "xpu":
        variables["PADDLE_DISTRI_BACKEND"] = "bkcl"
    else:
        variables |= {"PADDLE_DISTRI_BACKEND": "xccl", "PADDLE_XCCL_BACKEND": device}
    if (_STAND_INS / device).is_dir():
        paths = (str(_STAND_INS / device), settings.text("PYTHONPATH"))
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return variables


def emulation_of(device: str | None, card_size: str | None = None) -> Emulation | None:
    """What `launch` takes in order to start a job on this device, or on a real one for None."""
    if card_size is not None:
        parse_size("--card-size", card_size)
        if device is None:
            raise UsageError("--card-size limits an emulated device. Add --emulate, such as npu.")
    return None if device is None else functools.partial(_for_a_job, device, card_size)


def _for_a_job(
    device: str, card_size: str | None, given: Mapping[str, str], count: int
) -> dict[str, str]:
    emulated = environment(device, count)
    if card_size is not None:
        emulated["VENDOR_LAYERS_EMULATED_CARD_SIZE"] = card_size
    requested = given.get("VENDOR_LAYERS_DEVICE", "").partition(":")[0].strip().lower()
    if requested == "cpu":
        raise UsageError(
            f"VENDOR_LAYERS_DEVICE=cpu would keep the job off the emulated {device}, and so away "
            "from its limits. Unset the variable, or do not emulate."
        )
    if "PYTHONPATH" in emulated:
        paths = emulated["PYTHONPATH"].split(os.pathsep)[0], given.get("PYTHONPATH")
        emulated["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return emulated


def _device_type(device: object) -> str:
    name = device.strip().lower() if isinstance(device, str) else ""
    if name in _VENDORS:
        return name
    if _RESERVED.fullmatch(name):
        raise UsageError(
            f"Cannot emulate {name!r}: the name is reserved for Paddle's built-in devices. "
            "Use npu, xpu or a plug-in's type such as mlu."
        )
    is_valid = re.fullmatch(r"[a-z][a-z0-9_]{0,30}", name)
    if (lookalike := _lookalike(name)) and not (is_valid and name in settings.outside_backends()):
        meant = next((kind for kind, words in _VENDORS.items() if lookalike in words), None)
        remedy = f"Did you mean {meant}?" if meant else "That vendor's device is not emulated."
        raise UsageError(
            f"Cannot emulate {device!r}: it reads like {lookalike}, but would have none of that "
            f"device's limits. {remedy} Use npu, xpu or a plug-in's type such as mlu, sdaa or gcu. "
            "For a generic device, use chip, or the name of a backend that you have installed."
        )
    if not is_valid:
        raise UsageError(
            f"{device!r} is not a device type. Use npu, xpu or a plug-in's type such as mlu: "
            "up to 31 letters, digits and underscores, starting with a letter, with no index."
        )
    print(
        f"vendor_layers: the emulated {name} is a generic device, with no vendor's operators or "
        "limits. For a vendor's, emulate npu, xpu, mlu, sdaa or gcu.",
        file=sys.stderr,
    )
    return name


def _lookalike(name: str) -> str | None:
    """The vendor's or product's name that this one contains, or misspells."""
    known = [*itertools.chain(*_VENDORS.values()), *_NOT_EMULATED]
    parts = [name, *re.findall(r"[a-z]+", name), *re.findall(r"[a-z0-9]+", name)]

    def typos(word: str) -> int:
        is_inside = word in name if len(word) > _SHORT else name.startswith(word)
        return 0 if is_inside else min(settings.typos(part, word) for part in parts)

    near = [word for word in known if typos(word) <= (2 if len(word) > _SHORT else 1)]
    return min(near, key=typos, default=None)
