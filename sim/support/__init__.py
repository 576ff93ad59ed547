"""Settings, files and other needs that every part has."""
