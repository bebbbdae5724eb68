# FSDP2: each rank reads its own samples, and holds half of the weights, gradients and optimizer state.
dp_shard_size: 2
