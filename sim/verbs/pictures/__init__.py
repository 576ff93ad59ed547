"""Pictures of a run: a Perfetto trace and an offline page."""
