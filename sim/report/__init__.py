"""What a run found and measured, as data and as text."""
