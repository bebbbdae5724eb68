"""Tensor parallelism: each rank holds slices of the large matrices."""
