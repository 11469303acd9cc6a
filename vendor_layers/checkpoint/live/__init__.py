"""Saving and loading a running model and its optimizer."""
