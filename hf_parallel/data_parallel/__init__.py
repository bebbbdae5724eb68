"""Data parallelism: FSDP (ZeRO-3), and the all-reduce of gradients between replicas."""
