# Tensor parallelism that also splits the activations between layers along the sequence.
tp_size: 2
sequence_parallel: true
