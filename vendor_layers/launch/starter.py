"""The parent of a job's ranks. It is a process of its own, since it may have to import Paddle."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from pathlib import Path

from vendor_layers.core import settings
from vendor_layers.errors import VendorLayersError
from vendor_layers.launch import rank
from vendor_layers.launch.placement import device_variables
from vendor_layers.launch.variables import for_ranks


def main() -> None:
    folder = Path(sys.argv[1])
    request = json.loads((folder / "request.json").read_text())
    rank.end_with_parent(request["front"])
    given = settings.inherited()  # before Paddle adds to it
    try:
        placements = device_variables(request["ranks"], request["devices"])
        environments = for_ranks(given, request["ranks"])
    except VendorLayersError as error:
        (folder / "refusal").write_text(str(error))
        return
    command = [sys.executable, "-u", rank.__file__, *sys.argv[1:]]
    supervisors = [
        subprocess.Popen(command, env=environment | placement, start_new_session=True)
        for environment, placement in zip(environments, placements, strict=True)
    ]
    running = {supervisor.pid: number for number, supervisor in enumerate(supervisors)}
    while running:
        process, status = os.wait()
        if (number := running.pop(process, None)) is not None and status:
            code = os.waitstatus_to_exitcode(status)
            sys.exit(f"The supervisor of rank {number} ended with status {code}.")


if __name__ == "__main__":
    main()
