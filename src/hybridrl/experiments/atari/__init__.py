"""Reproducible Atari offline datasets, and the searches that found their expert games."""
