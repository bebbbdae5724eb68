"""Linear layers and the cross-entropy, with backward passes of our own."""
