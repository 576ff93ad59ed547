"""The format of a recording: writing it as a run goes, and reading it back."""
