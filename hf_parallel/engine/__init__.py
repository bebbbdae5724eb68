"""One optimizer step over the global batch. Nothing here knows the Trainer."""
