"""deep-hyq with its defaults on five tasks that were not used to tune them, and on Flappy Bird.

    pip install minigrid==3.4.0 matplotlib mujoco imageio
    pip install --no-deps minatar==1.0.15 flappy-bird-gymnasium==0.4.0  # Its pygame would replace pygame-ce.
    python benchmarks/unseen.py --out DIR [TASK...] [--seeds 3]

Each task has two datasets of equal size: a mixed one (half scripted, half random steps) and a random one.
Datasets and run summaries are cached in DIR: delete a file to recompute it.
"""

import functools
import importlib
import statistics
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
from measuring import create_parser, load_or_compute, print_headings, print_row

import hybridrl

# The tasks and the sizes were fixed before the learner saw any of them. Do not change them to suit a result.
TASKS = ("connect_four", "door_key", "space_invaders", "pendulum", "reacher", "flappy_bird")
DATASET_STEPS = 20_000
ONLINE_STEPS = 20_000

VARIANTS = {  # The heading, the dataset and the online steps.
    "hybrid": ("Hybrid", "mixed", ONLINE_STEPS),
    "online": ("Online only", None, ONLINE_STEPS),
    "offline": ("Offline only", "mixed", 0),
    "hybrid_random": ("Hybrid, random log", "random", ONLINE_STEPS),
}
DATASETS = ("mixed", "random")


def load_or_collect_dataset(task: ModuleType, name: str, directory: Path) -> hybridrl.Dataset:
    path = directory / f"{name}.npz"
    if not path.exists():
        select_action = functools.partial(task.select_action, rng=np.random.default_rng(0))
        policy = {select_action: 0.5, "random": 0.5} if name == "mixed" else "random"
        hybridrl.collect(task.make_env, policy, steps=DATASET_STEPS, out=path, seed=DATASETS.index(name))
    return hybridrl.load_dataset(path, env=task.make_env)


def measure_final_return(
    task: ModuleType, dataset: hybridrl.Dataset | None, steps: int, seed: int, path: Path
) -> float:
    def train() -> dict:
        summary = hybridrl.train(task.make_env, dataset, steps=steps, seed=seed).summary
        print(f"{path}: {summary['return_mean']:.4g} in {summary['seconds']:.0f} s", file=sys.stderr)
        return summary

    return load_or_compute(path, train)["return_mean"]


def format_row(name: str, seeds: int, directory: Path) -> list[str]:
    task = importlib.import_module(f"unseen_tasks.{name}")  # Late, so that a task needs only its own package.
    directory.mkdir(parents=True, exist_ok=True)
    datasets = {dataset: load_or_collect_dataset(task, dataset, directory) for dataset in DATASETS}
    row = [
        name,
        task.KIND,
        f"{ONLINE_STEPS:,}",
        *(format_return(datasets[dataset].episode_returns.mean()) for dataset in DATASETS),
    ]
    for variant, (_, dataset, steps) in VARIANTS.items():
        returns = [
            measure_final_return(
                task, datasets.get(dataset), steps, seed, directory / f"{variant}_{seed}.json"
            )
            for seed in range(seeds)
        ]
        low, mean, high = (format_return(statistic(returns)) for statistic in (min, statistics.mean, max))
        row.append(f"{mean} ({low} to {high})")
    return row


def format_return(value: float) -> str:
    return f"{value:,.{2 if abs(value) < 10 else 1 if abs(value) < 100 else 0}f}"


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"default: {' '.join(TASKS)}")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.tasks) - set(TASKS):
        parser.error(f"no such task: {', '.join(sorted(unknown))}")
    if args.seeds < 1:
        parser.error("--seeds must be at least 1")

    rows = [format_row(name, args.seeds, args.out / name) for name in args.tasks or TASKS]
    headings = ["Task", "Kind", "Online steps", "Mixed log", "Random log"]
    print_headings(*headings, *(heading for heading, _, _ in VARIANTS.values()))
    for row in rows:
        print_row(*row)


if __name__ == "__main__":
    main()
