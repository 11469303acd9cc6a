"""The one door to Paddle's private and undocumented parts.

Whatever a module here relies on has a test of its own in tests/contracts.
"""
