# Context parallelism: each rank holds half of every sequence.
cp_size: 2
