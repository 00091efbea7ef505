"""The novelty bonus, for off-policy and finite-horizon learners."""
