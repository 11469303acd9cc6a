"""Our own patch tables, for Paddle, PaddleNLP and PaddleFormers.

The JSON files are the tables, and the modules hold the patches that they name.
"""

from __future__ import annotations

from pathlib import Path

import paddle

from vendor_layers import patching
from vendor_layers.integrations.versions import warn_if_untested
from vendor_layers.mesh.axes import separate_gloo_stores
from vendor_layers.patching.table import Source
from vendor_layers.pipeline import schedules
from vendor_layers.resolver import get_env_device
from vendor_layers.sharding import wrappers as sharding
from vendor_layers.training import optimizer_patches

__all__ = ["retrofit"]


def retrofit() -> patching.Handle:
    """Make Paddle's fleet layers, PaddleNLP and PaddleFormers run on the active backend.

    Call it on every rank, before `fleet.init` and before building the model. The libraries may be
    imported before or after, and need not be installed. `explain()` lists what was patched.

    Returns:
        A handle whose `undo()` puts the originals back. It is also a context manager. The patches
        that keep training right have a handle of their own, in `patching.installed()`.
    """
    get_env_device()  # moves Paddle to the requested device before any parameter exists
    warn_if_untested()
    tables: list[Source] = [*sorted(Path(__file__).parent.glob("*.json"))]
    if paddle.distributed.get_world_size() > 1:
        separate_gloo_stores()
        sharding.await_first_use()
        optimizer_patches.install()
        tables.insert(0, schedules.patch_table())
    return patching.apply(tables)
