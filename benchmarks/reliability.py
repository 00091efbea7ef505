"""How often `train` confirms a target, and its interval covers, on tasks whose true mean return is known.

Every policy has the same return distribution, so a target above its mean is unattainable.
"""

import logging

import gymnasium as gym
import numpy as np
from measuring import create_parser, get_seeds, print_headings, print_row

import hybridrl


def create_failures(rate, failure, noise=0.0):
    return lambda rng: failure if rng.random() < rate else rng.normal(1, noise)


# Name: (sampler, true mean, episode length, unattainable target, attainable target).
CASES = {
    "1% pay -100": (create_failures(0.01, -100, 0.05), -0.01, 1, 0.9, -3),
    "2% pay -100": (create_failures(0.02, -100, 0.05), -1.02, 1, 0.9, -5),
    "Bernoulli 0.95": (create_failures(0.05, 0), 0.95, 20, 0.96, 0.85),
    "Bernoulli 0.9": (create_failures(0.1, 0), 0.9, 20, 0.91, 0.8),
    "Normal(100, 10)": (lambda rng: rng.normal(100, 10), 100, 20, 100.1, 95),
    # The evaluator was fixed before these three were written.
    "Lognormal cost": (lambda rng: -rng.lognormal(0, 1.5), -np.exp(1.125), 10, -3.0, -8),
    "2% pay 500, else 1": (lambda rng: 500 if rng.random() < 0.02 else 1, 10.98, 10, 11.5, 2),
    "Student t, 3 degrees": (lambda rng: 50 + 5 * rng.standard_t(3), 50, 50, 50.2, 42),
}


class KnownMean(gym.Env):
    """Pays one sample of the case's distribution on the last step."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def __init__(self, case):
        self.sample_return, _, self.horizon, *_ = CASES[case]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return 0, {}

    def step(self, action):
        self.step_count += 1
        is_last = self.step_count == self.horizon
        return 0, self.sample_return(self.np_random) if is_last else 0, is_last, False, {}


def main():
    parser = create_parser(__doc__, seeds=200)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE")
    parser.add_argument("--episodes", type=int, default=1500, help="the online budget; 0 for the default one")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    print_headings("Returns", "Mean", "Target", "Reached", "Interval covers", "Median total steps")
    for case in arguments.cases:
        _, mean, length, *targets = CASES[case]
        options = {"env_args": {"case": case}, "steps": arguments.episodes * length or None, "workers": 0}
        for target in targets:
            summaries = [
                hybridrl.train(KnownMean, target_return=target, seed=seed, **options).summary
                for seed in get_seeds(arguments)
            ]
            reached_count = sum(summary["reached_target"] for summary in summaries)
            covered_count = sum(
                low <= mean <= high for summary in summaries for low, high in [summary["return_ci"]]
            )
            total_steps = np.median([summary["total_steps"] for summary in summaries])
            print_row(case, f"{mean:.4g}", target, reached_count, covered_count, f"{total_steps:,.0f}")


if __name__ == "__main__":
    main()
