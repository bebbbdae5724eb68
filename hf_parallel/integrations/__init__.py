"""Where the package meets Accelerate, the Trainer and TRL."""
