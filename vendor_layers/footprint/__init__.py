"""The work of `vendor-layers memory`. See docs/reference/memory-command.md.

Nothing here imports Paddle. `weights` lists what the decoder in `models` holds, `operations` says
what each of its operations keeps, and `passes` puts those in the decoder's order. So a change of
what the decoder or an operation keeps needs a change here too, as the tests against the emulator
will say.
"""
