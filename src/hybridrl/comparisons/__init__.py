"""Train a grid of algorithms, settings and seeds, and aggregate the results."""
