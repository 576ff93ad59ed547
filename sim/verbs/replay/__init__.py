"""Checking a recording against a new run, or against another recording."""
