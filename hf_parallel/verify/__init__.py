"""Checking a layout's loss and gradients against one process, on a tiny model or on the model itself."""
