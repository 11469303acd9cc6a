"""The one door to Paddle's private and undocumented parts.

Whatever a module here relies on has a test of its own in tests/paddle_internals. This file does not
import Paddle.
"""

# What the launcher patches on every rank.
COPY_PATCHES = {
    "paddle.Tensor.set_value": [{"patch_import": f"{__name__}.storage.set_value_wrapper"}],
}
GLOO_PATCHES = {
    "paddle.distributed.collective._new_process_group_impl": [
        {"patch_import": f"{__name__}.stores.gloo_store_wrapper", "copies": False}
    ],
}
# And where there are several: quick stores on loopback, and one for each gloo group.
START_UP_PATCHES = {
    **GLOO_PATCHES,
    "paddle.base.core.create_or_get_global_tcp_store": [
        {"patch_import": f"{__name__}.stores.prompt_store_wrapper"}
    ],
}
