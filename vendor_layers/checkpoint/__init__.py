"""Checkpoints that move between degrees."""
