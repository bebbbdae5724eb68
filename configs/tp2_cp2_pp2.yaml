# Three axes on 8 ranks. With 16, the ranks left over make two replicas.
tp_size: 2
cp_size: 2
pp_size: 2
