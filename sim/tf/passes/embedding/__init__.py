"""Embedding sequencing and pipelining: a tagged step becomes four parts, two of them on SparseCores."""
