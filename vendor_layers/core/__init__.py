"""Layouts, settings and other foundations. Nothing here imports Paddle."""
