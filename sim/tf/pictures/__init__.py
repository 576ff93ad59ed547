"""A picture of a graph's split between host and cores."""
