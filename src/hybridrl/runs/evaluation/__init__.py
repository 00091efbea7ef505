"""Policy evaluation: rollouts, sequential tests and policy selection."""
