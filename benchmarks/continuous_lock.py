"""The continuous lock: how often each method opens it, when sampling and when acting deterministically.

    python benchmarks/continuous_lock.py [--methods METHOD...] [--seeds 3] [--first-seed 100] [--horizon 50]

Each learner runs `reproduce continuous-lock`, and its saved policy then runs 1,000 fresh episodes each way.
Time includes generating the dataset. `cloning` is a regression in this script, not a library learner.
"""

import itertools
from dataclasses import dataclass, replace

import numpy as np
from lock import measure_success_rate
from measuring import create_parser, get_seeds, print_headings, print_row, time_call

import hybridrl
from hybridrl.core.protocols import Policy, PolicyInput
from hybridrl.data.buffers.transition_buffers import OfflineBuffer
from hybridrl.experiments.continuous_lock import ENV_ID, make_dataset

BUDGETS = {"hnpg": 3_000_000, "trpo": 3_000_000, "rlpd": 150_000, "cloning": 0}


@dataclass(frozen=True)
class LinearGaussianPolicy:
    """For each step, the Gaussian with a linear mean that makes the dataset's actions most likely."""

    weights: np.ndarray
    standard_deviations: np.ndarray
    samples: bool = False

    @classmethod
    def fit(cls, buffer: OfflineBuffer, horizon: int) -> LinearGaussianPolicy:
        weights, standard_deviations = [], []
        for step in range(horizon):
            rows = buffer.table.take(buffer.get_rows_at_step(step))
            inputs = append_bias(rows.observations[""])
            weights.append(np.linalg.lstsq(inputs.T @ inputs, inputs.T @ rows.actions, rcond=1e-8)[0])
            standard_deviations.append((rows.actions - inputs @ weights[-1]).std(0))
        return cls(np.array(weights), np.array(standard_deviations))

    def choose(self, policy_input: PolicyInput, rng: np.random.Generator) -> np.ndarray:
        means = np.einsum(
            "ri,ria->ra", append_bias(policy_input.observations[""]), self.weights[policy_input.steps]
        )
        return rng.normal(means, self.samples * self.standard_deviations[policy_input.steps]).clip(0, 1)


def append_bias(observations: np.ndarray) -> np.ndarray:
    return np.column_stack([observations, np.ones(len(observations))])


def train_method(method: str, horizon: int, seed: int) -> tuple[Policy, int, int]:
    """Return the policy, its online steps and its total steps."""
    if method == "cloning":
        return (
            LinearGaussianPolicy.fit(OfflineBuffer(make_dataset(horizon, seed, seed=seed).table), horizon),
            0,
            0,
        )
    settings = {"algo": method, "horizon": horizon, "steps": BUDGETS[method]}
    run = hybridrl.reproduce("continuous-lock", seed=seed, settings=settings)
    summary = run.summary
    return run.policy.model, summary["online_steps"], summary["total_steps"]


def main() -> None:
    parser = create_parser(__doc__, seeds=3)
    parser.add_argument("--methods", nargs="+", choices=BUDGETS, default=list(BUDGETS))
    parser.add_argument("--horizon", type=int, default=50)
    arguments = parser.parse_args()

    print_headings("Method", "Seed", "Sampling", "Deterministic", "Online steps", "Total steps", "CPU s")
    for method, seed in itertools.product(arguments.methods, get_seeds(arguments)):
        seconds, (policy, online_steps, total_steps) = time_call(
            train_method, method, arguments.horizon, seed
        )
        env_args = {"horizon": arguments.horizon, "lock_seed": seed}
        rates = (
            measure_success_rate(replace(policy, samples=flag), ENV_ID, env_args, seed)
            for flag in (True, False)
        )
        print_row(
            method,
            seed,
            *(f"{rate:.1%}" for rate in rates),
            f"{online_steps:,}",
            f"{total_steps:,}",
            f"{seconds:.0f}",
        )


if __name__ == "__main__":
    main()
