"""A user's plugin: a stateful policy for CartPole, and a learner for it. Subprocesses import this too."""

import os
import signal
from dataclasses import dataclass
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from hybridrl.acting.collectors import StepCollector
from hybridrl.acting.policies import EpsilonGreedy, StatefulGreedyPolicy
from hybridrl.acting.policy_kinds import register_policy_kind
from hybridrl.algorithms.learner import Learner
from hybridrl.core.settings import Share
from hybridrl.envs.gym_spaces import describe_spaces

WEIGHTS = np.float32([0.3, -0.2, 4.0, -0.05])  # Poor enough that episodes have different lengths.
SPACES = describe_spaces(
    *(getattr(gym.make("CartPole-v1"), f"{name}_space") for name in ("observation", "action"))
)


@register_policy_kind
class FilterPolicy(StatefulGreedyPolicy):
    """Linear in a low-pass filter of the observations. It is not a dataclass, on purpose."""

    kind = "test-filter"

    def __init__(self, spaces=SPACES, weights=WEIGHTS):
        self.spaces, self.weights = spaces, weights

    def create_state(self, row_count):
        return {"filtered": np.full((row_count, 4), 0.01, np.float32), "count": np.zeros(row_count, np.int64)}

    def compute_values_with_state(self, policy_input, state):
        filtered = 0.7 * state["filtered"] + policy_input.observations[""]
        # The offset is zero only if the caller's step equals the number of calls on this state.
        scores = (filtered * self.weights).sum(-1) + 1000 * (state["count"] - policy_input.steps)
        return np.stack([-scores, scores], -1), {"filtered": filtered, "count": state["count"] + 1}

    def export(self):
        return {}, {"weights": self.weights}

    @classmethod
    def restore(cls, spaces, settings, arrays):
        return cls(spaces, arrays["weights"])


def compute_expected_actions(observations):
    """Return the actions of `FilterPolicy()` for the observations of one episode, without the library."""
    filtered, actions = np.full(4, 0.01, np.float32), []
    for observation in observations:
        filtered = 0.7 * filtered + observation
        actions.append(int((filtered * WEIGHTS).sum() > 0))
    return actions


class FilterLearnerState(NamedTuple):
    policy: FilterPolicy
    update_count: int = 0


class FilterLearner(Learner):
    """Its weights depend on the sampled transitions, so one different action changes the final policy."""

    @dataclass(frozen=True)
    class Config:
        learning_rate: Share = 0.0
        epsilon: Share = 0.0

    collector = StepCollector(width=4, steps=36)

    def init(self, sources, rng):
        return FilterLearnerState(FilterPolicy(self.problem.spaces))

    def update(self, state, sources, rng):
        direction = sources.sample(64, rng).next_observations[""].mean(0)
        weights = state.policy.weights + self.config.learning_rate * direction
        return FilterLearnerState(FilterPolicy(self.problem.spaces, weights), state.update_count + 1)

    def policy(self, state):
        return state.policy

    def behaviour(self, state):
        return EpsilonGreedy(state.policy, self.problem.spaces.action, self.config.epsilon)

    def metrics(self, state):
        return {"updates": state.update_count}


class KillAtStep(gym.Wrapper):
    """Sends SIGKILL to its own process at step `KILL_AT_STEP`, counted over all instances."""

    step_count = 0

    def step(self, action):
        KillAtStep.step_count += 1
        if str(KillAtStep.step_count) == os.environ.get("KILL_AT_STEP"):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)


def make_env():
    """CartPole without its native vector form."""
    return KillAtStep(gym.make("CartPole-v1", max_episode_steps=60))


class RewardExpectedActions(gym.Wrapper):
    """The return is minus the number of actions that differ from `compute_expected_actions`."""

    def __init__(self):
        super().__init__(make_env())

    def reset(self, **arguments):
        observation, info = super().reset(**arguments)
        self.observations = [observation]
        return observation, info

    def step(self, action):
        reward = -float(action != compute_expected_actions(self.observations)[-1])
        observation, _, *rest = super().step(action)
        self.observations.append(observation)
        return observation, reward, *rest
