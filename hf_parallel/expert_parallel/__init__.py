"""Expert parallelism: each rank holds some experts of every MoE layer, and tokens travel to them."""
