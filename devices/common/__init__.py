"""Small needs of every layer that belong to none."""
