# Single layers taken out of the tensor-parallel plan of a Llama.
tp_size: 2
plan:
  model.layers.*.self_attn: data_parallel
  model.layers.0.mlp: non_parallel
