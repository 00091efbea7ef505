"""Save and load the reward that `irl` learns."""

import os
from pathlib import Path

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.nets.reward import LearnedReward
from hybridrl.nets.storage import pack_weights, unpack_weights
from hybridrl.runs.storage.model_files import open_model, write_model

REWARD_FILE = "reward.safetensors"
REWARD_FORMAT = 1


def save_reward(reward: LearnedReward, directory: Path) -> None:
    details = {"ending_weight": reward.termination_weight, "likelihood_weight": reward.likelihood_weight}
    write_model(
        directory / REWARD_FILE,
        REWARD_FORMAT,
        reward.spaces,
        details,
        pack_weights(reward.features, reward.weights),
    )


def load_reward(path: str | os.PathLike[str]) -> LearnedReward:
    """Load the reward at `path`, a run directory or a reward file. No code in it is run."""
    path = Path(path).expanduser()
    file = path / REWARD_FILE if path.is_dir() else path
    if not file.is_file():
        raise InputError(
            f"There is no reward at '{file}'. Name a finished run of algo='irl', or a module:function."
        )
    with open_model(file, REWARD_FORMAT, "reward") as (spaces, description, arrays):
        factors = (float(description[key]) for key in ("ending_weight", "likelihood_weight"))
        reward = LearnedReward(spaces, *unpack_weights(arrays), *factors)
        # Mismatched arrays fail now, not during training.
        if not np.isfinite(
            reward(spaces.observation.create_zeros(1), spaces.action.create_zeros(1)[""], np.ones(1, bool))
        ).all():
            raise ValueError("its rewards are not finite")
        return reward
