"""Race hybridrl's defaults against tuned Stable-Baselines3 and SBX, to a target return.

docs/benchmarks.md says how to install the peers. Without --peers, only hybridrl runs. Each run is a new
process, and they go one at a time with all of this process's cores. A second call with the same --out goes on
where the first stopped.
"""

import functools
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from measuring import (
    create_parser,
    get_script_path,
    get_seeds,
    load_or_compute,
    print_headings,
    print_row,
    run_child,
)
from race_tasks import TASKS

import hybridrl

WARM, COLD = "hybridrl", "hybridrl, cold cache"
PEERS = {"stable_baselines3": "Stable-Baselines3", "sbx": "SBX"}
MEASURES = [
    ("Time", WARM, "seconds"),
    ("Time, cold cache", COLD, "seconds"),
    ("Total steps", WARM, "total_steps"),
]


class Race:
    def __init__(self, directory, peers_python):
        self.directory, self.peers_python, self._warmed = directory, peers_python, set()

    def get_result(self, runner, task, seed):
        run = self._run_peer if runner in PEERS else self._run_hybridrl
        file = self.directory / "results" / f"{task.name} {runner} {seed}.json"
        result = load_or_compute(file, functools.partial(run, runner, task, seed))
        result["total_steps"] = result["online_steps"] + result["evaluation_steps"]
        print(f"{file.stem}: {result['seconds']:.1f} s, {result['total_steps']:,} steps", file=sys.stderr)
        return result

    def _run_hybridrl(self, runner, task, seed):
        if runner == WARM and task.name not in self._warmed:
            self._warmed.add(task.name)
            self._run_hybridrl(WARM, task, seed=0)
        with tempfile.TemporaryDirectory(dir=self.directory) as temporary_directory:
            command = [
                "env",
                f"XDG_CACHE_HOME={temporary_directory if runner == COLD else self.directory}",
                sys.executable,
            ]
            command += ["-m", "hybridrl", "train", "--env", task.env, "--data", task.log(self.directory)]
            command += [f"--env-arg={key}={value}" for key, value in task.env_args.items()]
            command += ["--target-return", task.target, "--out", f"{temporary_directory}/run", "--seed", seed]
            seconds = run_child(*command).seconds
            return json.loads(Path(temporary_directory, "run/summary.json").read_text()) | {
                "seconds": seconds
            }

    def _run_peer(self, library, task, seed):
        arguments = task.env, json.dumps(task.env_args), self._write_peer_arrays(task), task.target, seed
        child = run_child(self.peers_python, get_script_path("race_peer.py"), library, *arguments)
        return child.answer | {"seconds": child.seconds - child.answer["evaluation_seconds"]}

    def _write_peer_arrays(self, task):
        """The peers read no logs, so they get ready arrays, off the clock."""
        rows = hybridrl.load_dataset(task.log(self.directory), task.env, env_args=task.env_args).transitions()
        arrays = {
            name: np.hstack(list(values.values())) if isinstance(values, dict) else values
            for name, values in vars(rows).items()
            if values is not None
        }
        np.savez(path := self.directory / f"{task.name}.npz", **arrays)
        return path


def compute_median(runs, key):
    return statistics.median(run[key] for run in runs)


def get_best_peer_median(results, task, key):
    return min(compute_median(results[task.name, peer], key) for peer in task.peers)


def print_runs(results):
    print_headings("Task", "Runner", "Reached", "Seconds (range)", "Online steps", "Total steps", "Return")
    for (name, runner), runs in results.items():
        seconds, returns = [run["seconds"] for run in runs], [run.get("return_mean") for run in runs]
        if runner != COLD:
            print_row(
                name,
                PEERS.get(runner, runner),
                f"{sum(run['reached_target'] for run in runs)}/{len(runs)}",
                f"{statistics.median(seconds):.1f} ({min(seconds):.1f} to {max(seconds):.1f})",
                *(f"{compute_median(runs, key):,.0f}" for key in ("online_steps", "total_steps")),
                "" if None in returns else f"{min(returns):.4g} to {max(returns):.4g}",
            )


def print_ratios(tasks, results):
    ratios = [
        [
            get_best_peer_median(results, task, key) / compute_median(results[task.name, runner], key)
            for task in tasks
        ]
        for _, runner, key in MEASURES
    ]
    print()
    print_headings("Better peer / hybridrl", *(label for label, *_ in MEASURES))
    for task, row in zip(tasks, zip(*ratios, strict=True), strict=True):
        print_row(task.name, *(f"{ratio:.1f}x" for ratio in row))
    print_row("Geometric mean", *(f"{statistics.geometric_mean(column):.1f}x" for column in ratios))


def plot_results(tasks, results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3), layout="constrained")
    names = [task.name.rpartition("-")[0] for task in tasks]
    panels = [
        ("Seconds", "seconds"),
        ("Total simulator steps", "total_steps"),
    ]
    for axes, (label, key) in zip(figure.subplots(1, 2, sharey=True), panels, strict=True):
        ours = [compute_median(results[task.name, WARM], key) for task in tasks]
        theirs = [get_best_peer_median(results, task, key) for task in tasks]
        axes.hlines(names, ours, theirs, color="0.85", zorder=1)
        axes.scatter(ours, names, color="#1f6feb", label="hybridrl")
        axes.scatter(theirs, names, color="0.4", marker="s", label="The better of SBX and Stable-Baselines3")
        axes.set(xscale="log", xlabel=f"{label} to the target", ylim=(len(tasks) - 0.5, -0.5))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.tick_params(left=False)
        axes.spines[["top", "right", "left"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=150)


def main():
    parser = create_parser(__doc__, seeds=5)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help="by default, all")
    parser.add_argument("--out", type=Path, required=True, help="for logs, results and race.png")
    parser.add_argument("--peers", metavar="PYTHON", help="the interpreter that has both peers")
    arguments = parser.parse_args()
    os.environ.pop(
        "PYTHONDONTWRITEBYTECODE", None
    )  # An installed package has its bytecode, and a checkout not.
    arguments.out.mkdir(parents=True, exist_ok=True)
    race, results = Race(arguments.out.absolute(), arguments.peers), {}
    tasks = [task for task in TASKS if task.name in arguments.tasks or not arguments.tasks]
    for seed in get_seeds(arguments):
        for task in tasks:
            for runner in (WARM, COLD, *(task.peers if arguments.peers else ())):
                results.setdefault((task.name, runner), []).append(race.get_result(runner, task, seed))
    print_runs(results)
    if arguments.peers:
        print_ratios(tasks, results)
        plot_results(tasks, results, arguments.out / "race.png")


if __name__ == "__main__":
    main()
