"""How soon a run starts, and whether a long one grows in memory or compiles again (Linux only).

python benchmarks/endurance.py start|memory|compiling
"""

import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from measuring import create_parser, print_headings, print_row, run_child

STEPS, REPLAY_SIZE = 1_000_000, 50_000
# Few updates, so that a million steps take a minute. The rest are defaults.
LONG_RUNS = {
    "deep-hyq": ("CartPole-v1", {"updates_per_step": 0.1}),
    "rlpd": ("Pendulum-v1", {"updates_per_step": 0.05}),
    "ppo": ("MountainCar-v0", {"epochs": 2}),
}
FEW_EPISODES = {"check_episodes": 3, "test_episodes": 3}
SHORT = {"offline_updates": 32, "hidden": [16]}
SHORT_RUNS = {
    **dict.fromkeys(
        ("deep-hyq", "dqn", "dqfd", "finetune", "cql", "bc", "irl"), ("CartPole-v1", 3000, SHORT)
    ),
    **dict.fromkeys(("rlpd", "sac", "ddpgfd"), ("Pendulum-v1", 3000, SHORT)),
    **{algo: ("CartPole-v1", 20_000, {}) for algo in ("ppo", "rnd")},
    **{algo: ("hybridrl/ContinuousLock-v0", 30_000, {}) for algo in ("hnpg", "trpo")},
    **{algo: ("CartPole-v1", 6000, {"oracle": "mlp", "horizon": 10}) for algo in ("hyq", "hac")},
}


def measure_startup():
    import hybridrl

    with tempfile.TemporaryDirectory() as directory:
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        command = [sys.executable, "-m", "hybridrl"]
        seconds = statistics.median(run_child(*command, "--help").seconds for _ in range(7))
        print(f"hybridrl --help: {seconds:.2f} s")
        for env in ("CartPole-v1", "Acrobot-v1", "Pendulum-v1"):
            hybridrl.collect(env, steps=20_000, out=(dataset := f"{directory}/{env}.npz"))
            for goal, target in {"no target": [], "a target out of reach": ["--target-return", 1e6]}.items():
                latencies = []
                for seed in range(6):
                    out, start_time = Path(directory, f"{env}-{goal}-{seed}"), time.time()
                    flags = [
                        "--data",
                        dataset,
                        "--steps",
                        8,
                        "--seed",
                        seed,
                        "--set",
                        "test_episodes=1",
                        *target,
                    ]
                    run_child(*command, "train", "--out", out, *flags)
                    latencies.append((out / "metrics.jsonl").stat().st_mtime - start_time)
                latency = statistics.median(latencies[1:])
                print(f"{env}, {goal}: first online step taken and evaluated within {latency:.2f} s")


def run_monitored(algo, env, steps, settings):
    """Return, for each evaluation: online steps, iterations, programs lowered so far, and resident MB."""
    import jax.monitoring

    import hybridrl

    events, evaluations = [], []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: (
            events.append(event) if event.endswith("jaxpr_to_mlir_module_duration") else None
        )
    )

    def record_evaluation(metrics, _):
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        evaluations.append(
            (metrics["online_steps"], metrics["rounds"], len(events), pages * os.sysconf("SC_PAGESIZE") / 1e6)
        )

    settings = settings | FEW_EPISODES
    with tempfile.TemporaryDirectory() as out:
        dataset = hybridrl.collect(env, steps=5000)
        hybridrl.train(
            env, dataset, algo=algo, steps=steps, out=out, settings=settings, on_check=record_evaluation
        )
    return evaluations


def measure_command_peak(algo, steps):
    """Return the command's peak resident bytes. A short run first fills the compilation cache."""
    env, settings = LONG_RUNS[algo]
    flags = [
        f"--set={name}={value}"
        for name, value in (settings | FEW_EPISODES | {"replay_size": REPLAY_SIZE}).items()
    ]
    command = [sys.executable, "-m", "hybridrl"]
    with tempfile.TemporaryDirectory() as directory:
        dataset = f"{directory}/log.npz"
        run_child(*command, "collect", "--env", env, "--policy", "random", "--steps", 5000, "--out", dataset)
        command += ["train", "--data", dataset, "--algo", algo, *flags]
        run_child(*command, "--steps", 5000, "--out", f"{directory}/short")
        return run_child(*command, "--steps", steps, "--out", f"{directory}/run").peak_bytes


def measure_memory(names):
    milestones = [STEPS // 10, STEPS // 4, STEPS // 2, STEPS]
    sizes = [f"MB at {milestone:,}" for milestone in milestones]
    print_headings("Learner", "Task", *sizes, "Programs, first and last", "Command's peak MB, first and last")
    for algo in names or LONG_RUNS:
        evaluations = run_child(sys.executable, __file__, "--child", algo).answer
        at_milestones = [
            next(evaluation for evaluation in evaluations if evaluation[0] >= 0.999 * milestone)
            for milestone in milestones
        ]
        programs = next(evaluation for evaluation in evaluations if evaluation[0])[2], evaluations[-1][2]
        print_row(
            f"`{algo}`",
            LONG_RUNS[algo][0],
            *(f"{evaluation[3]:.0f}" for evaluation in at_milestones),
            "{}, {}".format(*programs),
            ", ".join(
                f"{measure_command_peak(algo, steps) / 1e6:.0f}" for steps in (milestones[0], milestones[-1])
            ),
        )


def count_compilations(names):
    import jax

    print_headings("Learner", "Iterations", "Programs", "Iteration of the last compilation")
    for algo in names or SHORT_RUNS:
        env, steps, settings = SHORT_RUNS[algo]
        jax.clear_caches()  # Some learners share a program.
        evaluations = run_monitored(algo, env, steps, settings | {"check_every": 1, "episode_limit": 50})
        print_row(
            f"`{algo}`",
            *evaluations[-1][1:3],
            next(evaluation[1] for evaluation in evaluations if evaluation[2] == evaluations[-1][2]),
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        env, settings = LONG_RUNS[sys.argv[2]]
        print(json.dumps(run_monitored(sys.argv[2], env, STEPS, settings | {"replay_size": REPLAY_SIZE})))
        sys.exit()
    parser = create_parser(__doc__)
    parser.add_argument("part", choices=["start", "memory", "compiling"])
    parser.add_argument("learners", nargs="*")
    arguments = parser.parse_args()
    measure_startup() if arguments.part == "start" else {
        "memory": measure_memory,
        "compiling": count_compilations,
    }[arguments.part](arguments.learners)
