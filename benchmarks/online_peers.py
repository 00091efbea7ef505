"""hybridrl's ppo and dqn beside Stable-Baselines3's, which get the RL Zoo's tuned settings.

quality: the returns of our defaults and of the peer after equal steps, on the same fresh episodes.
speed: CPU seconds of collecting and learning at the peer's network, batch size and update count, without
imports, compilation or evaluation. Pin it to one core, with OMP_NUM_THREADS=1.

docs/benchmarks.md says how to install the peers.
"""

import itertools
import json
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
from measuring import (
    create_parser,
    get_script_path,
    get_seeds,
    load_or_compute,
    measure_flop_rate,
    measure_min_seconds,
    print_headings,
    print_row,
    run_child,
)
from online_peer_tasks import TASKS, compute_mean_return

import hybridrl
from hybridrl.core.protocols import PolicyInput
from hybridrl.envs.factory import EnvFactory
from hybridrl.runs.evaluation.confidence import compute_student_interval
from hybridrl.runs.training.loop import learn
from hybridrl.runs.training.plan import EnvInfo, make_plan

REPEATS = 3  # Each time is the minimum over these.


def run_peer(python, mode, name, steps, seeds):
    output = run_child(python, get_script_path("online_peer.py"), mode, name, steps, *seeds).output
    return [json.loads(line) for line in output.splitlines()]


def measure_peer_returns(arguments, name, steps, seeds):
    file = f"{name.replace(':', '-')}-{steps}-{seeds[0]}-{len(seeds)}.json"
    return load_or_compute(
        arguments.cache and arguments.cache / file,
        lambda: [run["last"] for run in run_peer(arguments.peers, "quality", name, steps, seeds)],
    )


def measure_returns(task, steps, seed):
    """Of the last policy, which like the peer's is not selected, and of the verified one."""
    policies, settings = [], {"algo": task.algo, "steps": steps, "seed": seed, "test_episodes": 1}
    run = hybridrl.train(task.env, settings=settings, on_check=lambda _, policy: policies.append(policy))

    def score(policy):
        def act(observations):
            return policy.choose(
                PolicyInput({"": observations}, np.zeros(len(observations), int), None), None
            )

        return compute_mean_return(task.env, act, seed)

    return score(policies[-1].model), score(run.policy.model)


def format_interval(returns):
    return "{:.1f} ({:.1f} to {:.1f})".format(np.mean(returns), *compute_student_interval(np.array(returns)))


def compare_quality(arguments):
    seeds = get_seeds(arguments)
    print_headings("Learner", "Task", "Steps", "Stable-Baselines3", "Ours, last", "Ours, verified")
    for name in arguments.tasks:
        task = TASKS[name]
        steps = task.zoo_steps if arguments.zoo_steps else task.steps
        ours = zip(*(measure_returns(task, steps, seed) for seed in seeds), strict=True)
        columns = [measure_peer_returns(arguments, name, steps, seeds), *ours]
        print(name, np.round(columns, 1).tolist(), file=sys.stderr)
        print_row(task.algo, task.env, f"{steps:,}", *map(format_interval, columns))


def measure_speed(task, settings):
    """Seconds and updates. The first repeat compiles."""
    env_factory, updates = EnvFactory(task.env, {}), []

    def run():
        run_settings = settings | {"algo": task.algo, "steps": task.timed_steps}
        plan = make_plan(
            run_settings, EnvInfo(env_factory.spaces, None, env_factory.time_limit, {}), None, None, None
        )
        learner, rng = plan.learner, np.random.default_rng(0)
        runner = env_factory.create_runner(learner.collector.width, rng, None)
        *_, state = learn(learner, learner.init(plan.sources, rng), plan.sources, runner, plan.steps, rng)
        updates.append(learner.metrics(state)["updates"])

    return measure_min_seconds(run), updates[-1]


def estimate_min_seconds(task, settings, updates, rate):
    """Stepping the environment, and the matrix products at the machine's best rate."""
    env_count = settings.get("environments", 8)
    envs = gym.make_vec(task.env, env_count)
    envs.reset(seed=0)
    actions = [envs.action_space.sample() for _ in range(task.timed_steps // env_count)]
    stepping = measure_min_seconds(lambda: [envs.step(action) for action in actions])
    sizes = (
        *envs.single_observation_space.shape,
        *settings["hidden"],
        getattr(envs.single_action_space, "n", 1),
    )
    forward = sum(2 * inputs * outputs for inputs, outputs in itertools.pairwise(sizes))
    # A gradient costs three passes. PPO has two networks, and double Q-learning two more passes for a target.
    learning, acting = {"ppo": (6, 2), "dqn": (5, 1)}[task.algo]
    return (
        stepping + forward * (learning * updates * settings["batch_size"] + acting * task.timed_steps) / rate
    )


def compare_speed(arguments):
    rate = measure_flop_rate()
    print(f"Matrix products run at {rate / 1e9:.0f} GFLOP/s.\n")
    times = "Peer", "Ours", "Limit", "Peer / ours", "Ours / limit"
    print_headings("Learner", "Task", "Steps", "Updates (peer, ours)", *times)
    for name in arguments.tasks:
        task = TASKS[name]
        runs = run_peer(arguments.peers, "speed", name, task.timed_steps, range(REPEATS))
        peer = min(runs, key=lambda run: run["seconds"])
        seconds, updates = measure_speed(task, peer["settings"])
        limit = estimate_min_seconds(task, peer["settings"], updates, rate)
        cells = [task.algo, task.env, f"{task.timed_steps:,}", f"{peer['updates']:,}, {updates:,}"]
        cells += [f"{duration:.2f} s" for duration in (peer["seconds"], seconds, limit)]
        cells += [f"{peer['seconds'] / seconds:.1f}x", f"{seconds / limit:.1f}x"]
        print_row(*cells)


def main():
    parser = create_parser(__doc__, seeds=5)
    parser.add_argument("mode", choices=["quality", "speed"])
    parser.add_argument("--peers", metavar="PYTHON", required=True, help="the interpreter that has the peer")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS), metavar="ALGO:ENV")
    parser.add_argument("--zoo-steps", action="store_true", help="the Zoo's own budgets, which take an hour")
    parser.add_argument("--cache", type=Path, help="a directory that caches the peer's returns")
    arguments = parser.parse_args()
    {"quality": compare_quality, "speed": compare_speed}[arguments.mode](arguments)


if __name__ == "__main__":
    main()
