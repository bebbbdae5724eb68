"""Where weights come from: loading and initialising them a shard at a time."""
