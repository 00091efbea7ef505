"""HNPG on the continuous lock, with the offline dataset of Zhou et al. (2023)."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hybridrl.core.settings import Count, CountOrZero, build_config
from hybridrl.data.dataset import Dataset
from hybridrl.envs.continuous_lock import get_lock_class
from hybridrl.envs.lock import ACTIONS, DEAD
from hybridrl.experiments.lock import BaseLockConfig, roll_out_lock, stack_steps, validate_dataset_size
from hybridrl.runs.api.train import train
from hybridrl.runs.training.results import Run

ENV_ID = "hybridrl/ContinuousLock-v0"

# The best actions open the lock of 50 steps 98% of the time.
TRAINING_DEFAULTS = {
    "algo": "hnpg",
    "target_return": 0.9,
    "test_episodes": 1000,
    "steps": 3_000_000,
}
# Few transitions reveal the action's effect, so iterations are large and few, with long policy steps.
POLICY_GRADIENT_DEFAULTS = {"batch_size": 256, "actor_steps": 4, "actor_rows": 512, "max_kl": 0.5}
EPISODES_PER_ITERATION = 1000


@dataclass(frozen=True)
class ContinuousLockConfig(BaseLockConfig):
    horizon: Count = 50
    log_episodes: CountOrZero = 50_000  # 0 trains online only.
    paper_rules: bool = False  # The decoy at the last step only, and no clipping, as in the authors' code.

    @property
    def env_args(self) -> dict[str, Any]:
        return super().env_args | ({"paper_rules": True} if self.paper_rules else {})


def run(out: str | os.PathLike[str] | None, settings: Mapping[str, Any], progress: bool) -> Run:
    config, data = build_config(ContinuousLockConfig, settings), None
    settings = TRAINING_DEFAULTS | config.get_training_settings(settings)
    if settings["algo"] in ("hnpg", "trpo"):
        settings = (
            POLICY_GRADIENT_DEFAULTS | {"round_steps": EPISODES_PER_ITERATION * config.horizon} | settings
        )
    if config.log_episodes and settings["algo"] != "trpo":
        data = make_dataset(**config.env_args, episodes=config.log_episodes, seed=config.seed)
    return train(ENV_ID, data, out=out, env_args=config.env_args, settings=settings, progress=progress)


def make_dataset(
    horizon: int = 50, lock_seed: int = 0, episodes: int = 50_000, seed: int = 0, paper_rules: bool = False
) -> Dataset:
    """Generate episodes whose actions are the one-hot correct one, or with probability 1/H a uniform vector.

    Args:
        horizon: The number of steps H in an episode.
        lock_seed: The seed of the lock's combination.
        episodes: The number of episodes.
        seed: The seed of the sampled transitions.
        paper_rules: Whether the decoy reward comes at the last step only.
    """
    rng, lock = np.random.default_rng([seed, horizon]), get_lock_class(paper_rules)(horizon, lock_seed)
    validate_dataset_size(lock, episodes)

    def select_actions(step: int, states: np.ndarray) -> np.ndarray:
        # The dead state takes the second good state's action, as in the authors' code.
        actions = np.eye(ACTIONS, dtype=np.float32)[lock.combination[step, np.minimum(states, DEAD - 1)]]
        uniform = rng.random(episodes) < 1 / horizon
        actions[uniform] = rng.random((uniform.sum(), ACTIONS))
        return actions

    by_step = roll_out_lock(lock, episodes, select_actions, rng)
    env_args = ContinuousLockConfig(horizon, lock_seed, paper_rules=paper_rules).env_args
    return stack_steps(by_step, ENV_ID, env_args, has_episodes=True)
