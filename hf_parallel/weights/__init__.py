"""Where weights come from and where they go: initialising, loading, sharding, saving."""
