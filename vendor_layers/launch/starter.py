"""Becomes Paddle's launcher, after choosing its arguments for the devices that are present."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

from vendor_layers.errors import UsageError, VendorLayersError
from vendor_layers.launch import rank


def _placement(ranks: int, devices: list[int] | None) -> list[str]:
    from vendor_layers import settings
    from vendor_layers.paddle_internals.devices import present_devices
    from vendor_layers.resolver.device import select_device

    device = select_device()
    if device.type == "cpu":
        if devices and settings.emulated() is None:
            raise UsageError("--devices chooses accelerators, and the device is the CPU.")
        os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"
        return ["--nproc_per_node", str(ranks)]
    requested = settings.device()
    if requested is not None and requested[1] is not None:
        if ranks > 1:
            raise UsageError(
                "VENDOR_LAYERS_DEVICE has an index, which would put every rank on one device. "
                f"Set it to {device.type}, and choose the indices with --devices."
            )
        devices = devices or [device.index]
    if devices:
        return ["--devices", ",".join(map(str, devices))]
    count = present_devices()[device.type]
    if ranks > count:
        raise UsageError(
            f"{ranks} ranks need as many devices, and there are {count} of type {device.type}. "
            "Use fewer ranks, or set VENDOR_LAYERS_DEVICE=cpu."
        )
    return ["--nproc_per_node", str(ranks)]


def main() -> None:
    folder, command = Path(sys.argv[1]), sys.argv[2:]
    request = json.loads((folder / "request.json").read_text())
    rank.end_with_parent(request["front"])
    try:
        placement = _placement(request["ranks"], request["devices"])
    except VendorLayersError as error:
        (folder / "refusal").write_text(str(error))
        return
    from paddle.distributed.launch.main import launch

    # The script's arguments go through a file: the launcher would take some of them for its own.
    (folder / "command.json").write_text(json.dumps(command))
    options = ["--host", "127.0.0.1", "--log_dir", str(folder / "log"), *placement]
    sys.argv[1:] = [*options, rank.__file__, str(folder)]
    launch()


if __name__ == "__main__":
    main()
