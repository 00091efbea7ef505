"""Speed of Atari's environment runners, and the cost and content of its offline datasets.

python benchmarks/atari.py runners
python benchmarks/atari.py log [easy|medium|hard] [ID]
"""

import dataclasses
import resource
import sys
import time

import numpy as np
from ale_py import AtariVectorEnv

from hybridrl.acting.collectors import generate_transitions
from hybridrl.acting.policies import UniformPolicy
from hybridrl.envs.atari import Protocol
from hybridrl.envs.factory import open_env_factory
from hybridrl.envs.runners.vector_env import VectorEnvRunner
from hybridrl.experiments.atari.logs import make_dataset

MONTEZUMA = "ALE/MontezumaRevenge-v5"


def time_call(work):
    wall, cpu = time.perf_counter(), time.process_time()
    result = work()
    return result, time.perf_counter() - wall, time.process_time() - cpu


def measure_runners(env_count=8):
    """Run eight random games to completion, on one emulator each and on a single vector environment."""

    def create_vector_env(count):
        return AtariVectorEnv("montezuma_revenge", count, **dataclasses.asdict(Protocol()))

    with open_env_factory(MONTEZUMA) as env_factory:
        policy = UniformPolicy(env_factory.spaces.action)
        for name, runner in {
            "one emulator per instance": env_factory.create_runner(env_count, np.random.default_rng(0)),
            "one vector environment": VectorEnvRunner(
                create_vector_env, env_factory.spaces, env_count, np.random.default_rng(0), 4500
            ),
        }.items():
            runner.start(env_count)
            steps = generate_transitions(runner, policy, np.random.default_rng(0), np.inf)
            rows, wall, cpu = time_call(lambda steps=steps: sum(map(len, steps)))
            print(
                f"{name}: {rows:,} steps of {runner.steps_taken:,} emulated, "
                f"{rows / wall:,.0f} a second, {rows / cpu:,.0f} a CPU second"
            )


def measure_dataset(name="hard", env_id=MONTEZUMA):
    """The first call builds the dataset, unless it is already cached."""
    for call in ("first", "cached"):
        dataset, wall, cpu = time_call(lambda: make_dataset(name, env_id=env_id))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"{call}: {wall:.1f} s, {cpu:.1f} CPU s, {peak:.2f} GB at the peak, {dataset}")
        print(f"  quartiles of the scores: {np.percentile(dataset.episode_returns, [0, 25, 50, 75, 100])}")
        del dataset


if __name__ == "__main__":
    {"runners": measure_runners, "log": measure_dataset}[sys.argv[1]](*sys.argv[2:])
