"""Datasets of other libraries that are not a single file: their directories, and their objects."""
