"""The work of `vendor-layers finetune`. See docs/reference/finetune-command.md.

Only `training` and `trainable` import Paddle. The other modules run in the command's own process,
which checks all that it can before it starts any ranks.
"""
