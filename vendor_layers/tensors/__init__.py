"""Helpers for tensors."""
