"""Becomes Paddle's launcher, after choosing its arguments for the devices that are present."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from vendor_layers.errors import UsageError, VendorLayersError
from vendor_layers.launch import rank


def _placement(ranks: int, devices: list[int] | None) -> list[str]:
    from vendor_layers.core import settings
    from vendor_layers.paddle_internals import devices as paddles
    from vendor_layers.resolver.device import select_device

    device = select_device()
    if device.type == "cpu":
        if devices and settings.emulated() is None:
            raise UsageError("--devices chooses accelerators, and the device is the CPU.")
        paddles.hide_devices_from_launcher()
        return ["--nproc_per_node", str(ranks)]
    labels = paddles.launchers_labels()
    requested = settings.device()
    has_index = requested is not None and requested[1] is not None
    if has_index and ranks > 1:
        raise UsageError(
            "VENDOR_LAYERS_DEVICE has an index, which would put every rank on one device. "
            f"Set it to {device.type}, and choose the indices with --devices."
        )
    if devices and set(labels).issuperset(map(str, devices)):
        return ["--devices", ",".join(map(str, devices))]
    indices = devices or ([device.index] if has_index else range(ranks))
    count = min(len(labels), paddles.present_devices()[device.type])
    if max(indices) >= count:
        wanted = f"Device {max(indices)} is asked for" if devices or has_index else ""
        raise UsageError(
            f"{wanted or f'{ranks} ranks need as many devices'}, and there are {count} of type "
            f"{device.type}. Use fewer ranks or lower indices, or set VENDOR_LAYERS_DEVICE=cpu."
        )
    return ["--devices", ",".join(labels[index] for index in indices)]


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
