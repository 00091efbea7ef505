"""Register a test environment with or without a native vector form."""

import gymnasium as gym
import numpy as np

from hybridrl.envs.factory import open_env_factory
from hybridrl.envs.runners.multi_env import SyncEnvRunner
from hybridrl.envs.runners.vector_env import VectorEnvRunner

RUNNER_TYPES = [SyncEnvRunner, VectorEnvRunner]


def register_env(monkeypatch, make_env, runner_type):
    """Return an id of `make_env` that the library steps with `runner_type`."""

    def make_vector_env(num_envs):
        return gym.vector.SyncVectorEnv([make_env] * num_envs)

    vector_entry_point = make_vector_env if runner_type is VectorEnvRunner else None
    spec = gym.envs.registration.EnvSpec("Registered-v0", make_env, vector_entry_point=vector_entry_point)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    with open_env_factory(spec.id) as env_factory:
        assert type(env_factory.create_runner(2, np.random.default_rng(0))) is runner_type
    return spec.id
