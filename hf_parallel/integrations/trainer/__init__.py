"""The overrides of `transformers.Trainer`'s methods, one file for each concern."""
