"""The raw form of a dataset, and the mapping from column names to roles."""
