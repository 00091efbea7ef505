"""Environment instances in other processes."""
