"""Pipeline parallelism: each rank holds some of the blocks, and micro-batches flow through them."""
