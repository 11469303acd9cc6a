"""Pipeline parallelism: patches of fleet's stages and schedules, and the transfers between them."""
