"""Pictures of a run: a Perfetto trace, an offline page, and the split between host and cores."""
