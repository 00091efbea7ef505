"""The combination lock with continuous actions, of Zhou et al. (2023).

An action is a vector in [0, 1]¹⁰, and the discrete action is sampled from its softmax at temperature 0.1.
With `paper_rules`, the decoy reward and out-of-bounds actions are as in the authors' code.
"""

import gymnasium
import numpy as np

from hybridrl.envs.lock import ACTIONS, DEAD, DECOY_REWARD, CombinationLock, CombinationLockVector, Lock

TEMPERATURE = 0.1


class SoftmaxLock(Lock):
    def create_spaces(self) -> tuple[gymnasium.Space, gymnasium.Space]:
        return super().create_spaces()[0], gymnasium.spaces.Box(0, 1, (ACTIONS,))

    def advance(
        self, states: np.ndarray, step: int, actions: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        logits = self.clip_actions(actions).reshape(len(states), ACTIONS) / TEMPERATURE
        return super().advance(states, step, (logits + rng.gumbel(size=logits.shape)).argmax(-1), rng)

    def clip_actions(self, actions: np.ndarray) -> np.ndarray:
        """Without clipping, an out-of-bounds action would reach a higher probability than any valid one."""
        return np.clip(actions, 0, 1)


class PaperSoftmaxLock(SoftmaxLock):
    """Actions are not clipped. The decoy is paid at the last step only, to half of all failed episodes."""

    def advance(
        self, states: np.ndarray, step: int, actions: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        next_states, _ = super().advance(states, step, actions, rng)
        rewards = np.where(next_states == DEAD, DECOY_REWARD * (rng.random(len(states)) < 0.5), 1)
        return next_states, rewards * (step == self.horizon - 1)

    def clip_actions(self, actions: np.ndarray) -> np.ndarray:
        return np.asarray(actions)


def get_lock_class(paper_rules: bool) -> type[SoftmaxLock]:
    return PaperSoftmaxLock if paper_rules else SoftmaxLock


class ContinuousLockVector(CombinationLockVector):
    def __init__(self, num_envs: int = 1, horizon: int = 100, lock_seed: int = 0, paper_rules: bool = False):
        self.dynamics = get_lock_class(paper_rules)
        super().__init__(num_envs, horizon, lock_seed)


class ContinuousLock(CombinationLock):
    def __init__(self, horizon: int = 100, lock_seed: int = 0, paper_rules: bool = False):
        self.dynamics = get_lock_class(paper_rules)
        super().__init__(horizon, lock_seed)
