"""The hard suite: cloning, offline-only, online-only and hybrid training on published control tasks.

`run` writes one JSON file for each task, arm and seed. It skips those that exist or that another process is
running, so it can be interrupted, and several processes can share one --out. docs/benchmarks.md lists the
simulators to install.
"""

import itertools
import json
import sys
import time
import traceback
from pathlib import Path

import filelock
from hard_behavior import train_behavior_policy
from hard_table import ARM_TITLES, print_tables
from hard_tasks import GROUPS, PUBLISHED_RETURNS, TASKS, select_tasks
from measuring import create_parser, time_call
from race_tasks import ROOT

import hybridrl
from hybridrl.cli.options import add_settings
from hybridrl.core.output_files import write_atomically

DEFAULT_OUTPUT_DIRECTORY = ROOT / "runs" / "hard-suite"
DEFAULT_LOG_DIRECTORY = Path.home() / ".cache" / "hybridrl-hard-suite"


def train_arm(task, arm, seed, steps, settings, log_directory):
    """Return the `Run` and its CPU seconds, which exclude building the log."""
    log = None if arm == "online" else task.prepare_log(log_directory)
    arm_arguments = {"cloning": {"algo": "bc"}, "offline": {"steps": 0}}.get(arm, {"steps": steps})
    settings = {"workers": 0} | settings  # Workers change no result, and `process_time` would omit them.
    start_seconds = time.process_time()

    def record_check(metrics, _):
        seconds = time.process_time() - start_seconds
        keys = ("online_steps", "success_rate", "return_mean", "training_return_mean", "episodes")
        values = " ".join(f"{key}={metrics[key]:g}" for key in keys if key in metrics)
        print(f"  {task.name} {arm} seed={seed} cpu_seconds={seconds:.0f} {values}", flush=True)
        return {"cpu_seconds": seconds}

    run = hybridrl.train(
        task.env,
        log,
        env_args=task.env_args,
        seed=seed,
        settings=settings,
        on_check=record_check,
        **arm_arguments,
    )
    return run, time.process_time() - start_seconds


def score_policy(task, policy_path, seed, episode_count):
    """Evaluate the saved file. `evaluate` never uses the seeds of a run's own episodes."""
    result = hybridrl.evaluate(
        policy_path, task.env, env_args=task.env_args, episodes=episode_count, seed=seed, workers=0
    )
    scores = {
        "return": {"mean": result["return_mean"], "ci": result["return_ci"], "values": result["returns"]}
    }
    if "success" in task.metrics:
        success_count = round(result["success_rate"] * episode_count)
        values = [1] * success_count + [0] * (episode_count - success_count)
        scores["success"] = {"mean": result["success_rate"], "ci": result["success_ci"], "values": values}
    return {metric: scores[metric] for metric in task.metrics}, result["total_steps"]


def run_job(task, arm, seed, arguments):
    path = arguments.out / task.name / f"{arm}-{seed}.json"
    job = {"task": task.name, "group": task.group, "arm": arm, "seed": seed}
    job |= {"steps": arguments.steps or task.steps, "settings": arguments.settings or {}}
    with filelock.FileLock(path.with_suffix(".lock"), blocking=False):
        if path.exists():
            stored = json.loads(path.read_text())
            if changed := {key: stored[key] for key in job if stored[key] != job[key]}:
                raise SystemExit(f"{path} was run with {changed}. Choose another --out.")
            return
        run, cpu_seconds = train_arm(task, arm, seed, job["steps"], job["settings"], arguments.logs)
        policy_path = path.with_suffix(".safetensors")
        policy_path.unlink(missing_ok=True)  # Of an interrupted job.
        run.policy.save(policy_path)
        scoring_seconds, (scores, scoring_steps) = time_call(
            score_policy, task, policy_path, seed, arguments.episodes or task.episode_count
        )
        result = job | {"version": hybridrl.__version__, "cpu_seconds": cpu_seconds, "scores": scores}
        result |= {"scoring_cpu_seconds": scoring_seconds, "scoring_steps": scoring_steps}
        write_atomically(path, json.dumps(result | {"summary": run.summary, "curve": run.metrics}).encode())
    means = " ".join(f"{metric}={score['mean']:g}" for metric, score in scores.items())
    print(f"RESULT {task.name} {arm} seed={seed} cpu_seconds={cpu_seconds:.0f} {means}", flush=True)


def run_suite(arguments):
    is_screening = arguments.settings or arguments.steps or arguments.episodes
    if is_screening and arguments.out.resolve() == DEFAULT_OUTPUT_DIRECTORY:
        sys.exit(f"--set, --steps and --episodes need an --out other than {DEFAULT_OUTPUT_DIRECTORY}.")
    tasks, failed_jobs = select_tasks(arguments.tasks, arguments.draw_seed), []
    for seed, task, arm in itertools.product(arguments.seeds, tasks, arguments.arms):
        try:
            run_job(task, arm, seed, arguments)
        except filelock.Timeout:
            print(f"Skipping {task.name} {arm} seed={seed}: another process is running it.", flush=True)
        except Exception:  # The remaining jobs do not depend on it.
            traceback.print_exc()
            failed_jobs.append(f"{task.name} {arm} seed={seed}")
    if failed_jobs:
        sys.exit(f"Failed jobs: {', '.join(failed_jobs)}")


def parse_arguments():
    parser = create_parser(__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="run the jobs that have no result yet")
    table = commands.add_parser("table", help="print the results as Markdown")
    behavior = commands.add_parser("train-behavior", help="train the missing locomotion behavior policies")
    for command in (run, table):
        command.add_argument(
            "--out", type=Path, default=DEFAULT_OUTPUT_DIRECTORY, help="the results' directory"
        )
    names = [*GROUPS, *(task.name for task in TASKS)]
    run.add_argument(
        "--tasks", nargs="+", choices=names, default=GROUPS, metavar="NAME", help=", ".join(names)
    )
    run.add_argument("--arms", nargs="+", choices=list(ARM_TITLES), default=list(ARM_TITLES))
    run.add_argument("--seeds", nargs="+", type=int, default=[100, 101], help="tuning used lower ones")
    run.add_argument("--draw-seed", type=int, default=0, help="the seed that draws the held-out tasks")
    run.add_argument("--steps", type=int, help="the online steps, in place of each task's")
    run.add_argument("--episodes", type=int, help="the episodes that score a policy, in place of each task's")
    run.add_argument("--logs", type=Path, default=DEFAULT_LOG_DIRECTORY, help="the cache of offline datasets")
    behavior.add_argument(
        "--tasks", nargs="+", choices=list(PUBLISHED_RETURNS), default=list(PUBLISHED_RETURNS)
    )
    behavior.add_argument("--seed", type=int, default=0)
    behavior.add_argument("--steps", type=int, default=300_000, help="the maximum number of online steps")
    add_settings(run)
    add_settings(behavior)
    arguments = parser.parse_args()
    if getattr(arguments, "episodes", None) is not None and arguments.episodes < 2:
        parser.error(f"An interval needs --episodes of at least 2, but it is {arguments.episodes}.")
    return arguments


def main():
    arguments = parse_arguments()
    match arguments.command:
        case "run":
            run_suite(arguments)
        case "table":
            print_tables(arguments.out)
        case "train-behavior":
            for env_id in arguments.tasks:
                train_behavior_policy(env_id, arguments.seed, arguments.steps, arguments.settings or {})


if __name__ == "__main__":
    main()
