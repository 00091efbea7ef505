"""Small hand-written offline datasets and buffers."""

import numpy as np
from gymnasium.spaces import Discrete

from hybridrl.algorithms.hyq import HyQ
from hybridrl.algorithms.learner import TaskSpec
from hybridrl.core.protocols import PolicyInput
from hybridrl.core.transitions import Transitions
from hybridrl.data.buffers.mixed_buffer import MixedBuffer, OfflineRatioSchedule
from hybridrl.data.buffers.transition_buffers import OfflineBuffer, ReplayBuffer
from hybridrl.data.dataset import Dataset
from hybridrl.envs.gym_spaces import describe_spaces

SPACES = describe_spaces(Discrete(4), Discrete(3))


def make_transitions(*tuples, **fields):
    """Each tuple is (step, state, action, reward, next state)."""
    steps, states, actions, rewards, next_states = map(np.array, zip(*tuples, strict=True))
    all_false = np.zeros(len(steps), bool)
    fields = {"terminations": all_false, "truncations": all_false, "steps": steps} | fields
    return Transitions({"": states}, actions, rewards.astype(np.float32), {"": next_states}, **fields)


def make_mixed_buffer(offline=None, online=(), offline_ratio=0.5, spaces=SPACES):
    offline_buffer = (
        None if offline is None else OfflineBuffer(Dataset.from_transitions(offline, spaces).table)
    )
    replay = ReplayBuffer(spaces, 2 * len(online) + 1)
    if online:
        replay.add(make_transitions(*online, episode_ids=np.arange(len(online))))
    return MixedBuffer(offline_buffer, replay, OfflineRatioSchedule(offline_ratio))


def fit_hyq(sources, horizon, spaces=SPACES, **settings):
    """Return the learner, and its state after one backward pass."""
    learner, rng = HyQ(TaskSpec(spaces, horizon, None), HyQ.Config(**settings)), np.random.default_rng(0)
    return learner, learner.update(learner.init(sources, rng), sources, rng)


def make_policy_input(states, step=0, masks=None):
    return PolicyInput({"": np.array(states)}, np.full(len(states), step), masks)


def fit_q_table(sources, horizon, **settings):
    """Return the fitted (steps, states, actions) Q-values."""
    policy = fit_hyq(sources, horizon, **settings)[1].policy
    return np.array([policy.values(make_policy_input(range(4), step)) for step in range(horizon)])
