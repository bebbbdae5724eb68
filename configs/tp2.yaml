# Tensor parallelism: each rank holds half of every large matrix.
tp_size: 2
