"""Inverse RL on LunarLander, from reward-free episodes of Gymnasium's heuristic lander.

    python benchmarks/irl.py [--env ID] [--seeds 5] [--steps 20000] [--only irl +1 ...]

Every method gets the same dataset, online budget and evaluation. Evaluation selects a policy by its true
return, so the last policy of each run, which no true reward chose, is scored too. The constant rewards and
the saved reward all train the default hybrid learner, so between those only the reward differs.
"""

import logging
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from measuring import create_parser, format_values, get_seeds, print_headings, print_row, time_call

import hybridrl

METHODS = ("irl", "saved", "+1", "-1", "bc")
EPISODES = 30
EVALUATION_SETTINGS = {"check_every": 4000, "check_episodes": 10, "test_episodes": EPISODES}


def create_lander_heuristic(env):
    from gymnasium.envs.box2d.lunar_lander import heuristic

    lander = SimpleNamespace(unwrapped=SimpleNamespace(continuous="Continuous" in env))
    return lambda observation: heuristic(lander, observation)


def drop_rewards(dataset):
    columns = vars(dataset.transitions())
    return {name: values for name, values in columns.items() if values is not None and name != "rewards"}


def evaluate_selected_and_last(env, dataset, seed, **arguments):
    """The test returns of the verified policy and of the last one."""
    policies = []
    run = hybridrl.train(
        env,
        dataset,
        seed=seed,
        settings=EVALUATION_SETTINGS,
        on_check=lambda _, policy: policies.append(policy),
        **arguments,
    )
    last = policies[-1]
    if last.model is run.policy.model:
        return run.summary["return_mean"], run.summary["return_mean"]
    score = hybridrl.evaluate(last, env, episodes=EPISODES, seed=1000 + seed)
    return run.summary["return_mean"], score["return_mean"]


def format_columns_with_means(rows):
    """Return two cells for each column: its values and their mean."""
    return [
        cell
        for column in np.transpose(rows)
        for cell in (format_values(column, ".0f"), f"{column.mean():.0f}")
    ]


def main():
    parser = create_parser(__doc__, seeds=5, first_seed=10)
    parser.add_argument("--env", default="LunarLander-v3")
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--log-steps", type=int, default=4000)
    parser.add_argument("--only", nargs="+", choices=METHODS, default=METHODS, help="'saved' needs 'irl'")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    results = {method: [] for method in METHODS if method in options.only}
    for seed in get_seeds(options):
        dataset = hybridrl.collect(
            options.env, create_lander_heuristic(options.env), steps=options.log_steps, seed=seed
        )
        print(
            f"seed {seed}: {len(dataset.episode_returns)} episodes, mean {dataset.episode_returns.mean():.0f}"
        )
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory) / "irl"
            arguments = {
                "irl": {"algo": "irl", "out": directory},
                "saved": {"reward": directory},
                "+1": {"reward": lambda *step: 1},
                "-1": {"reward": lambda *step: -1},
                "bc": {"algo": "bc"},
            }
            for method, scores in results.items():
                method_arguments = arguments[method] | {"steps": options.steps}
                seconds, returns = time_call(
                    evaluate_selected_and_last, options.env, drop_rewards(dataset), seed, **method_arguments
                )
                scores.append(returns)
                print(f"  {method}: {np.round(returns)}, {seconds:.0f} s", flush=True)
    print_headings("Method", "Verified policy", "Mean", "Last policy", "Mean")
    for method, scores in results.items():
        print_row(method, *format_columns_with_means(scores))


if __name__ == "__main__":
    main()
