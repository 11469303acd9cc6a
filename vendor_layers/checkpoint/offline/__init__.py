"""Inspecting and resharding without a model. Does not import Paddle."""
