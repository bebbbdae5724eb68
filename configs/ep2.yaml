# Expert parallelism: each rank reads its own samples, and holds half of the experts of every MoE layer.
ep_size: 2
