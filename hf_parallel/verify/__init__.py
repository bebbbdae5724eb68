"""Comparing a layout with one process, on a tiny model of a model or on the model itself."""
