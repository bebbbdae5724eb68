"""Finding out about a user's model, without changing it."""
