"""Convert MDPs to and from Gymnasium environments, and trained policies to arrays."""

from typing import Any

import gymnasium
import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.core.protocols import PolicyInput
from hybridrl.runs.storage.saved_policy import SavedPolicy
from hybridrl.theory import validation
from hybridrl.theory.mdp import MDP

_TRANSFORMING_WRAPPERS = (gymnasium.ObservationWrapper, gymnasium.ActionWrapper, gymnasium.RewardWrapper)


class MDPEnv(gymnasium.Env):
    """An MDP as an environment. The observation is the state, and episodes are truncated at the horizon.

    Args:
        mdp: The MDP to sample.
    """

    def __init__(self, mdp: MDP):
        self.mdp, self.horizon = mdp, mdp.horizon
        self.observation_space = gymnasium.spaces.Discrete(mdp.states)
        self.action_space = gymnasium.spaces.Discrete(mdp.actions)
        self._step = mdp.horizon

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        """Start an episode, and return its first state and an empty info.

        Args:
            seed: Reseeds the environment's generator, if given.
            options: Unused. Gymnasium's interface requires it.
        """
        super().reset(seed=seed)
        self._state, self._step = int(self.mdp.sample_starts(1, self.np_random)[0]), 0
        return self._state, {}

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        """Return the next state, the reward, terminated (always False), truncated and an empty info.

        Args:
            action: An integer from 0 to A − 1.
        """
        if self._step == self.horizon:
            raise gymnasium.error.ResetNeeded("No episode is in progress: call reset().")
        reward, state = self.mdp.sample(self._step, self._state, action, self.np_random)
        self._state, self._step = int(state), self._step + 1
        return self._state, float(reward), False, self._step == self.horizon, {}


def from_gymnasium(env: str | gymnasium.Env, horizon: int | None = None, **env_args: Any) -> MDP:
    """The MDP of a toy-text task that lists its transitions, such as FrozenLake, CliffWalking or Taxi.

    States keep their indices. Every termination leads to one added absorbing state, the last, with reward 0.
    Each reward is replaced by its mean given (s, a), which changes no value.

    Args:
        env: An environment id, or an instance with `P` and `initial_state_distrib`.
        horizon: The number of steps H. The default is the environment's time limit.
        **env_args: Arguments of `gymnasium.make`, if `env` is an id.
    """
    if isinstance(env, str):
        try:
            built_env = gymnasium.make(env, **env_args)
        except Exception as error:
            raise InputError(f"Cannot build the environment: {type(error).__name__}: {error}") from error
        with built_env:
            return from_gymnasium(built_env, horizon)
    if env_args:
        raise InputError(f"env_args {sorted(env_args)} require 'env' to be an id, not an instance.")
    if not isinstance(env, gymnasium.Env):
        raise InputError(f"'env' must be an id or a gymnasium.Env, not a {type(env).__name__}.")
    task: Any = env.unwrapped
    if not (hasattr(task, "P") and hasattr(task, "initial_state_distrib")):
        raise InputError("The environment must list its dynamics as `P` and `initial_state_distrib`.")
    if getattr(task, "fickle_passenger", False) or _has_transforming_wrapper(env):
        raise InputError("A wrapper or an option changes this task in a way that its `P` does not show.")
    if horizon is None and (horizon := getattr(env.spec, "max_episode_steps", None)) is None:
        raise InputError("The environment has no time limit. Give a horizon.")

    terminal_state, actions = len(task.P), len(task.P[0])
    validation.validate_size("The transitions", terminal_state + 1, actions, terminal_state + 1)
    transitions, rewards = (
        np.zeros((terminal_state + 1, actions, terminal_state + 1)),
        np.zeros((terminal_state + 1, actions)),
    )
    for state, action in np.ndindex(terminal_state, actions):
        for probability, next_state, reward, terminated in task.P[state][action]:
            transitions[state, action, terminal_state if terminated else next_state] += probability
            rewards[state, action] += probability * reward
    transitions[terminal_state, :, terminal_state] = 1
    return MDP(transitions, rewards, np.append(task.initial_state_distrib, 0), horizon)


def policy_table(mdp: MDP, policy: SavedPolicy) -> np.ndarray:
    """Convert a trained policy to probabilities of shape (H, S, A). No action is masked.

    Args:
        mdp: The MDP whose states and actions the policy was trained on.
        policy: A policy from `hybridrl.train` or `load_policy`.
    """
    if not isinstance(policy, SavedPolicy):
        raise InputError(f"'policy' must come from train or load_policy, not be a {type(policy).__name__}.")
    states = policy.spaces.observation
    has_same_states = (
        states.is_discrete and states.start == 0 and states.count in (mdp.states, mdp.states - 1)
    )
    if not has_same_states or policy.spaces.action != mdp.spaces.action:
        raise InputError(f"The policy was not trained on the states and actions of {mdp}.")
    # The policy has no entry for the absorbing state that `from_gymnasium` adds, where actions are equal.
    policy_input = enumerate_policy_inputs(mdp)._replace(
        observations={"": np.tile(np.arange(mdp.states) % states.count, mdp.horizon)}
    )
    return mdp.policy(policy.model.choose(policy_input, np.random.default_rng(0)).reshape(mdp.shape[:2]))


def enumerate_policy_inputs(mdp: MDP) -> PolicyInput:
    """Return one row for each (h, s), in row-major order."""
    steps, states = np.indices(mdp.shape[:2]).reshape(2, -1)
    return PolicyInput({"": states}, steps, None)


def _has_transforming_wrapper(env: gymnasium.Env) -> bool:
    return isinstance(env, gymnasium.Wrapper) and (
        isinstance(env, _TRANSFORMING_WRAPPERS) or _has_transforming_wrapper(env.env)
    )
