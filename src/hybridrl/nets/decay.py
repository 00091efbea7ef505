"""An inverse-square-root learning rate schedule, which needs no total step count."""


def compute_decay_divisor(updates: int, settling_updates: int) -> float:
    """Return the divisor of a rate: 1 at first, then √(updates / settling_updates), and 10 at most.

    Args:
        updates: The number of gradient updates so far.
        settling_updates: The number of updates before the decay starts.
    """
    return min(10.0, max(1.0, updates / settling_updates) ** 0.5)
