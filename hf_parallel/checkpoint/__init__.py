"""Saving and resuming, on any layout."""
