"""The combination lock with rich observations, the hard-exploration task of Song et al. (2023).

In each of two good states, one action per step is correct: it leads to either good state, with reward 1 at
the last step. Any other action leads to the absorbing dead state, with a misleading reward of 0.1 half of the
time.
"""

import functools
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector.utils import batch_space

from hybridrl.core.errors import InputError

ACTIONS = 10
DEAD = 2  # States 0 and 1 are the good ones.
STATES = 3
NOISE = 0.1
DECOY_REWARD = 0.1
MAX_HORIZON = 4092  # The Hadamard matrix is then 4096 wide.


class Lock:
    """The latent dynamics, vectorized over states. `lock_seed` determines the correct actions."""

    def __init__(self, horizon: int, lock_seed: int):
        if not isinstance(horizon, int | np.integer) or not 1 <= horizon <= MAX_HORIZON:
            raise InputError(
                f"The lock's horizon must be an integer from 1 to {MAX_HORIZON}, but horizon={horizon!r}."
            )
        self.horizon = horizon = int(horizon)
        self.combination = np.random.default_rng(lock_seed).integers(ACTIONS, size=(horizon, DEAD))
        code_size = STATES + horizon + 1
        hadamard_factors = [np.array([[1, 1], [1, -1]], np.float32)] * (code_size - 1).bit_length()
        # The remaining rows would only multiply the code's zero padding.
        self._hadamard = functools.reduce(np.kron, hadamard_factors)[:code_size]
        self.width = self._hadamard.shape[1]

    def create_spaces(self) -> tuple[gymnasium.Space, gymnasium.Space]:
        return gymnasium.spaces.Box(-np.inf, np.inf, (self.width,)), gymnasium.spaces.Discrete(ACTIONS)

    def sample_good_states(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.integers(DEAD, size=count)

    def advance(
        self, states: np.ndarray, step: int, actions: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the next states and the rewards."""
        is_alive = states != DEAD
        is_correct = is_alive & (actions == self.combination[step, states % DEAD])
        is_decoy = is_alive & ~is_correct & (rng.random(len(states)) < 0.5)
        rewards = (is_correct & (step == self.horizon - 1)) + DECOY_REWARD * is_decoy
        return np.where(is_correct, self.sample_good_states(len(states), rng), DEAD), rewards

    def observe(self, states: np.ndarray, step: int, rng: np.random.Generator) -> np.ndarray:
        code = rng.standard_normal((len(states), len(self._hadamard)), np.float32)
        code *= NOISE
        code[np.arange(len(states)), states] += 1
        code[:, STATES + step] += 1
        return code @ self._hadamard


class CombinationLockVector(gymnasium.vector.VectorEnv):
    """Every episode lasts `horizon` steps, so all instances terminate together and reset on the next step."""

    metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.NEXT_STEP}  # noqa: RUF012
    dynamics = Lock

    def __init__(self, num_envs: int = 1, horizon: int = 100, lock_seed: int = 0):
        self.num_envs, self.horizon = num_envs, horizon
        self.lock = self.dynamics(horizon, lock_seed)
        self.single_observation_space, self.single_action_space = self.lock.create_spaces()
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._states, self._step = self.lock.sample_good_states(self.num_envs, self.np_random), 0
        return self.lock.observe(self._states, 0, self.np_random), {}

    def step(self, actions: np.ndarray) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if self._step == self.horizon:
            observations, rewards = self.reset()[0], np.zeros(self.num_envs)
        else:
            self._states, rewards = self.lock.advance(self._states, self._step, actions, self.np_random)
            self._step += 1
            observations = self.lock.observe(self._states, self._step, self.np_random)
        terminations = np.full(self.num_envs, self._step == self.horizon)
        return observations, rewards, terminations, np.zeros(self.num_envs, bool), {}


class CombinationLock(gymnasium.Env):
    dynamics = Lock

    def __init__(self, horizon: int = 100, lock_seed: int = 0):
        self.horizon = horizon
        self.lock = self.dynamics(horizon, lock_seed)
        self.observation_space, self.action_space = self.lock.create_spaces()
        self._step = horizon

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._states, self._step = self.lock.sample_good_states(1, self.np_random), 0
        return self.lock.observe(self._states, 0, self.np_random)[0], {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if self._step == self.horizon:
            raise gymnasium.error.ResetNeeded("No episode is in progress: call reset().")
        self._states, rewards = self.lock.advance(self._states, self._step, action, self.np_random)
        self._step += 1
        observation = self.lock.observe(self._states, self._step, self.np_random)[0]
        return observation, float(rewards[0]), self._step == self.horizon, False, {}
