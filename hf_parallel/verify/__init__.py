"""Comparing a layout with one process, on a tiny twin of a model or on the model itself."""
