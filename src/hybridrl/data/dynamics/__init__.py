"""The check of whether a dataset and a simulator have the same dynamics, rewards and terminations."""
