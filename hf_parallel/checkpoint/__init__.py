"""Distributed checkpoints that any layout can resume from, and export to Hugging Face's format."""
