"""From a model and a layout to a parallel model."""
