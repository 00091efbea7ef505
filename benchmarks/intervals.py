"""How often a comparison's 95% interval contains the true interquartile mean, by the number of seeds."""

import numpy as np
from measuring import print_headings, print_row

from hybridrl.comparisons.statistics import compute_interquartile_mean, estimate_interquartile_mean

rng = np.random.default_rng(5)
RETURNS = {
    "Normal": lambda shape: rng.normal(size=shape),
    "Skewed": lambda shape: rng.exponential(size=shape),
    "30% of seeds fail": lambda shape: (rng.random(shape) > 0.3) + 0.05 * rng.normal(size=shape),
}


def measure_coverage(sample, seeds):
    truth = compute_interquartile_mean(sample(10**6))
    return np.mean(
        [low <= truth <= high for _, low, high in map(estimate_interquartile_mean, sample((1000, seeds)))]
    )


if __name__ == "__main__":
    print_headings("Seeds", *RETURNS)
    for seeds in (2, 3, 5, 10, 20):
        print_row(seeds, *(f"{measure_coverage(sample, seeds):.0%}" for sample in RETURNS.values()))
