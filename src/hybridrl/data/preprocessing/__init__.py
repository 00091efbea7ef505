"""From the rows of a file to validated transitions."""
