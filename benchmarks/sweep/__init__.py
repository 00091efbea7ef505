"""Time every command, algorithm, oracle and reader at two sizes, each beside its floor."""
