"""A running mean and variance."""

from typing import NamedTuple

import numpy as np

from hybridrl.nets.layers import Array


class Moments(NamedTuple):
    """The statistics of the samples seen so far.

    Args:
        sample_count: The total weight of the samples.
        mean: Their mean, elementwise.
        variance: Their population variance, elementwise.
    """

    sample_count: float = 0
    mean: Array = 0.0
    variance: Array = 0.0

    def add_samples(self, samples: np.ndarray, decay: float = 1.0) -> Moments:
        """Return the statistics with a batch of samples added.

        Args:
            samples: An array whose first axis is the sample.
            decay: The factor by which the weight of all earlier samples is multiplied first.
        """
        count = decay * self.sample_count + len(samples)
        fraction, mean_difference = len(samples) / count, samples.mean(0, dtype=np.float64) - self.mean
        within_variance = (1 - fraction) * self.variance + fraction * samples.var(0, dtype=np.float64)
        return Moments(
            count,
            self.mean + fraction * mean_difference,
            within_variance + fraction * (1 - fraction) * mean_difference**2,
        )
