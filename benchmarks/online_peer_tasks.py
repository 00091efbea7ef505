"""What both sides of online_peers.py share: the tasks, and the episodes that score a policy."""

from typing import NamedTuple

import gymnasium as gym
import numpy as np

EPISODES = 50


class Task(NamedTuple):
    algo: str
    env: str
    zoo_steps: int  # The budget that the peer was tuned for.
    steps: int  # A budget that fits minutes of one core.
    timed_steps: int


TASKS = {
    f"{task.algo}:{task.env}": task
    for task in [
        Task("ppo", "CartPole-v1", 100_000, 30_720, 8192),
        Task("ppo", "Acrobot-v1", 1_000_000, 81_920, 12_288),
        Task("ppo", "Pendulum-v1", 100_000, 61_440, 8192),
        Task("dqn", "CartPole-v1", 50_000, 20_480, 2560),
        Task("dqn", "Acrobot-v1", 100_000, 10_240, 1024),
    ]
}


def compute_mean_return(env_id, act, seed):
    """Over episodes that no training has seen. `act` maps a batch of observations to actions."""
    envs = [gym.make(env_id) for _ in range(EPISODES)]
    active = {env: env.reset(seed=10**6 + seed * EPISODES + index)[0] for index, env in enumerate(envs)}
    total = 0.0
    while active:
        for env, action in zip(list(active), act(np.stack(list(active.values()))), strict=True):
            active[env], reward, terminated, truncated, _ = env.step(action)
            total += float(reward)
            if terminated or truncated:
                del active[env]
    return total / EPISODES
