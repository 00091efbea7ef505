"""The combination lock through the command: success, steps, wall time and peak memory for each seed.

    python benchmarks/lock.py [--seeds 10] [--first-seed 100] [--modes MODE...] [--set KEY=VALUE]

Time and memory are those of the whole process: start-up, generating the dataset, training and the final test.
Success is then measured separately, on 1,000 more fresh episodes of the saved policy.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from measuring import create_parser, get_seeds, print_headings, print_row, run_child

import hybridrl
from hybridrl.core.protocols import Policy
from hybridrl.envs.factory import open_env_factory
from hybridrl.runs.evaluation.rollouts import run_episodes

EPISODES = 1000
DATASETS = ("trajectory", "occupancy")
MODES = {
    "hybrid": [(dataset, []) for dataset in DATASETS],
    "offline": [(dataset, ["steps=0"]) for dataset in DATASETS],
    "online": [("none", [])],
}
COLUMNS = {
    "Success": ".1%",
    "Online steps": ",.0f",
    "Total steps": ",.0f",
    "Wall s": ".1f",
    "CPU s": ".1f",
    "Peak GB": ".2f",
}


def run_once(seed: int, settings: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as directory:
        flags = ["--seed", seed, "--out", directory, *(f"--set={setting}" for setting in settings)]
        child = run_child(sys.executable, "-m", "hybridrl", "reproduce", "lock", *flags)
        policy = hybridrl.load_policy(directory)
        summary = json.loads(Path(directory, "summary.json").read_text())
        results = (
            measure_success_rate(policy.model, policy.origin["env"], policy.origin["env_args"], seed),
            summary["online_steps"],
            summary["total_steps"],
            child.seconds,
            child.cpu_seconds,
            child.peak_bytes / 1e9,
        )
    return dict(zip(COLUMNS, results, strict=True))


def measure_success_rate(policy: Policy, env: str, env_args: dict[str, int], seed: int) -> float:
    rng = np.random.default_rng([seed, EPISODES])
    with open_env_factory(env, env_args) as env_factory:
        results = run_episodes(policy, env_factory.create_runner(EPISODES, rng), EPISODES, rng)
    return float(np.mean(results.returns == 1))


def format_row(mode: str, dataset: str, runs: list[dict[str, float]]) -> list[str]:
    cells = [mode, dataset, f"{sum(run['Success'] >= 0.99 for run in runs)} of {len(runs)}"]
    for name, spec in COLUMNS.items():
        values = [run[name] for run in runs]
        cells.append(f"{statistics.median(values):{spec}} ({min(values):{spec}} to {max(values):{spec}})")
    return cells


def main() -> None:
    parser = create_parser(__doc__, seeds=10)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--set", dest="settings", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()

    rows = []
    for mode in arguments.modes:
        for dataset, settings in MODES[mode]:
            runs = []
            for seed in get_seeds(arguments):
                runs.append(run_once(seed, [f"dataset={dataset}", *settings, *arguments.settings]))
                results = ", ".join(f"{name} {runs[-1][name]:{spec}}" for name, spec in COLUMNS.items())
                print(f"{mode}, {dataset}, seed {seed}: {results}", file=sys.stderr, flush=True)
            rows.append(format_row(mode, dataset, runs))
    print("Median (minimum to maximum) over the seeds.\n")
    print_headings("Training", "Dataset", "Seeds at 99%", *COLUMNS)
    for row in rows:
        print_row(*row)


if __name__ == "__main__":
    main()
