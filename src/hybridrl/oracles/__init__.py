"""Regression oracles: the weighted least-squares solvers of fitted Q-iteration."""
