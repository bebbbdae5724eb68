"""Context parallelism: each rank holds two chunks of every sequence."""
