"""The options of a layout, and reading them from text."""
