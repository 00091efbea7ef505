"""The files of a run directory: checkpoints, policies, metrics and the report."""
