"""`dagger` against `bc`, with the same number of expert labels and the same evaluation.

python benchmarks/dagger.py [--seeds 5] [--labels 2000]
"""

import logging
import sys
from pathlib import Path

from irl import create_lander_heuristic, format_columns_with_means
from measuring import create_parser, get_seeds, print_headings, print_row

import hybridrl

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from algorithms.road import Road, driver

TASKS = {
    "Road": (Road, driver),
    **{env: (env, create_lander_heuristic(env)) for env in ("LunarLander-v3", "LunarLanderContinuous-v3")},
}
EVALUATION_SETTINGS = {"check_episodes": 10, "test_episodes": 30}


def main():
    parser = create_parser(__doc__, seeds=5, first_seed=10)
    parser.add_argument("--labels", type=int, default=2000)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    print_headings("Task", "`bc`", "Mean", "`dagger`", "Mean")
    for name, (env, expert) in TASKS.items():
        returns = []
        for seed in get_seeds(options):
            shared = {"seed": seed, "settings": EVALUATION_SETTINGS}
            dataset = hybridrl.collect(env, expert, steps=options.labels, seed=seed)
            bc_run = hybridrl.train(env, dataset, algo="bc", **shared)
            dagger_run = hybridrl.train(env, algo="dagger", expert=expert, steps=options.labels, **shared)
            assert dagger_run.metrics[-1]["expert_queries"] <= len(dataset)
            returns.append([run.summary["return_mean"] for run in (bc_run, dagger_run)])
        print_row(name, *format_columns_with_means(returns))


if __name__ == "__main__":
    main()
