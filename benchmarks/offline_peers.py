"""Our bc and cql beside d3rlpy's, on the public datasets: the returns of their policies, or their speed.

Both sides get the transitions as hybridrl reads them. Pin the command to one core with taskset: times are CPU
seconds. Without --peer, only hybridrl runs.
"""

import hashlib
import itertools
import json
import tempfile
from pathlib import Path

import numpy as np
from measuring import (
    create_parser,
    get_script_path,
    get_seeds,
    load_or_compute,
    measure_flop_rate,
    print_headings,
    print_row,
    run_child,
    time_call,
)
from race_tasks import PUBLIC_DATASETS

import hybridrl
from hybridrl.algorithms.catalogue import get_learner_class, select_learner_factory
from hybridrl.algorithms.learner import TaskSpec
from hybridrl.core.settings import build_config
from hybridrl.data.buffers.mixed_buffer import MixedBuffer, OfflineRatioSchedule
from hybridrl.data.buffers.transition_buffers import OfflineBuffer, ReplayBuffer
from hybridrl.envs.factory import open_env_factory
from hybridrl.runs.evaluation.confidence import compute_student_interval

DATASETS = {
    "CartPole-v1": "d3rlpy/cartpole_v1.1.0.h5",
    "Acrobot-v1": "coach/acrobot_dataset.csv",
    "Pendulum-v1": "d3rlpy/pendulum_v1.1.0.h5",
}
UPDATES, EPISODES = 5120, 50

# Where d3rlpy differs from its defaults. Its CQL's are for a million updates, so here it learns faster.
SMALL = {"hidden": [64, 64], "batch_size": 128}
DISCRETE_CQL = SMALL | {"learning_rate": 1e-3, "target_update_interval": 100}
CONTINUOUS_CQL = SMALL | {"actor_learning_rate": 1e-3, "critic_learning_rate": 1e-3, "n_action_samples": 3}
PEER_SETTINGS = {("bc", env): {"hidden": [256, 256]} for env in DATASETS}
PEER_SETTINGS |= {("cql", env): CONTINUOUS_CQL if env == "Pendulum-v1" else DISCRETE_CQL for env in DATASETS}

# (algo, environment, width, batch size, updates): our default sizes, and then d3rlpy's.
SPEED_CASES = [
    ("bc", "CartPole-v1", 64, 128, 1024),
    ("bc", "Pendulum-v1", 64, 128, 1024),
    ("cql", "CartPole-v1", 64, 128, 512),
    ("cql", "Pendulum-v1", 64, 128, 128),
    ("bc", "CartPole-v1", 256, 100, 1024),
    ("bc", "Pendulum-v1", 256, 100, 1024),
    ("cql", "CartPole-v1", 256, 32, 512),
    ("cql", "Pendulum-v1", 256, 256, 32),
]
SAMPLED_ACTIONS = 30  # d3rlpy's default: 10 from each of its three distributions.
SAME_WORK = {"n_step": 1}
SAME_CONTINUOUS_WORK = {"actor_stride": 1, "action_samples": SAMPLED_ACTIONS // 2}


class Peer:
    def __init__(self, python, directory):
        self.python, self.directory = python, directory

    def run(self, jobs):
        for job in jobs:
            if not (path := self.directory / f"{job['env']}.npz").exists():
                rows = vars(
                    hybridrl.load_dataset(PUBLIC_DATASETS / DATASETS[job["env"]], job["env"]).transitions()
                )
                np.savez(path, **{name: values for name, values in rows.items() if values is not None})
        jobs = [job | {"log": str(self.directory / f"{job['env']}.npz")} for job in jobs]
        return run_child(self.python, get_script_path("offline_peer.py"), json.dumps(jobs)).answer

    def returns(self, algo, env, seeds):
        job = {"algo": algo, "env": env, "settings": PEER_SETTINGS[algo, env]}
        jobs = [job | {"updates": UPDATES, "episodes": EPISODES, "seed": seed} for seed in seeds]
        digest = hashlib.sha256(json.dumps(jobs).encode()).hexdigest()[:16]
        return load_or_compute(self.directory / f"{digest}.json", lambda: self.run(jobs))


def iterate_policies(algo, env, env_factory, settings, rng):
    """Yield the policy after each iteration."""
    task_spec = TaskSpec(env_factory.spaces, None, env_factory.time_limit)
    learner_class = select_learner_factory(algo, task_spec, settings)
    learner = learner_class(
        task_spec, build_config(learner_class.Config, learner_class.defaults(task_spec) | settings)
    )
    buffer = OfflineBuffer(hybridrl.load_dataset(PUBLIC_DATASETS / DATASETS[env], env).table)
    sources = MixedBuffer(buffer, ReplayBuffer(env_factory.spaces, 1), OfflineRatioSchedule(1))
    state = learner.init(sources, rng)
    for _ in range(learner.offline_rounds):
        state = learner.update(state, sources, rng)
        yield learner.policy(state)


def measure_returns(algo, env, seed):
    """Return the mean returns of the final policy and of the selected one."""
    policies = []
    run = hybridrl.train(
        env,
        PUBLIC_DATASETS / DATASETS[env],
        algo=algo,
        seed=seed,
        settings={"offline_updates": UPDATES // get_learner_class(algo).offline_rounds},
        on_check=lambda _, policy: policies.append(policy),
    )
    assert run.metrics[-1]["updates"] == UPDATES
    return [
        hybridrl.evaluate(policy, env, episodes=EPISODES, seed=1000 + seed)["return_mean"]
        for policy in (policies[-1], run.policy)
    ]


def format_interval(returns):
    """Return the mean over seeds, and the half-width of its 95% interval if there are several."""
    if not returns:
        return ""
    mean, interval = np.mean(returns), compute_student_interval(np.array(returns))
    return f"{mean:.1f} ± {interval[1] - mean:.1f}" if interval else f"{mean:.1f}"


def measure_update_seconds(algo, env, width, batch_size, updates):
    settings = {"hidden": [width, width], "batch_size": batch_size, "offline_updates": updates}
    with open_env_factory(env) as env_factory:
        settings |= SAME_WORK | SAME_CONTINUOUS_WORK
        policies = iterate_policies(algo, env, env_factory, settings, np.random.default_rng(0))
        next(policies)  # Compiles.
        return time_call(next, policies)[0] / updates


def count_flops(algo, env, width, batch_size):
    """A lower bound: it counts only our update's products between the two hidden layers."""
    if algo == "bc":
        passes = 3  # Forward, and back to both inputs and weights.
    elif env != "Pendulum-v1":
        passes = 3 + 2  # The target takes both networks.
    else:
        # Each critic: the dataset and policy actions, the target, the actor's gradient, and the samples.
        passes = 2 * (3 + 3 + 1 + 2 + SAMPLED_ACTIONS) + 3 + 1
    return passes * 2 * width**2 * batch_size


def compare_quality(peer, algos, seeds):
    print_headings("Algorithm", "Dataset", "d3rlpy, final", "hybridrl, final", "hybridrl, verified")
    for algo, env in itertools.product(algos, DATASETS):
        ours = zip(*(measure_returns(algo, env, seed) for seed in seeds), strict=True)
        columns = (peer.returns(algo, env, seeds) if peer else (), *ours)
        print_row(algo, env, *map(format_interval, columns))


def compare_speed(peer, algos):
    cases, rate = [case for case in SPEED_CASES if case[0] in algos], measure_flop_rate()
    jobs = [
        {"algo": algo, "env": env, "updates": updates, "episodes": 0, "seed": 0}
        | {"settings": {"hidden": [width, width], "batch_size": batch_size}}
        for algo, env, width, batch_size, updates in cases
    ]
    print(f"Large products run at {rate / 1e9:.0f} GFLOP/s. Times are in ms an update.\n")
    print_headings(
        "Algorithm", "Dataset", "Network, batch", "d3rlpy", "hybridrl", "Arithmetic limit", "Ratio"
    )
    for case, theirs in zip(cases, peer.run(jobs) if peer else [np.nan] * len(cases), strict=True):
        algo, env, width, batch_size, _ = case
        ours, limit = measure_update_seconds(*case), count_flops(algo, env, width, batch_size) / rate
        times = (f"{1000 * seconds:.3g}" for seconds in (theirs, ours, limit))
        print_row(algo, env, f"{width} x {width}, {batch_size}", *times, f"{theirs / ours:.1f}x")


def main():
    parser = create_parser(__doc__, seeds=5)
    parser.add_argument("mode", choices=["quality", "speed"])
    parser.add_argument("--peer", metavar="PYTHON", help="the interpreter that has d3rlpy")
    parser.add_argument("--algos", nargs="+", choices=["bc", "cql"], default=["bc", "cql"])
    parser.add_argument(
        "--cache", type=Path, help="a directory that caches d3rlpy's returns for the next run"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = arguments.cache or Path(temporary_directory)
        directory.mkdir(parents=True, exist_ok=True)
        peer = arguments.peer and Peer(arguments.peer, directory)
        if arguments.mode == "speed":
            compare_speed(peer, arguments.algos)
        else:
            compare_quality(peer, arguments.algos, get_seeds(arguments))


if __name__ == "__main__":
    main()
