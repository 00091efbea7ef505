"""One-state problems whose losses have closed forms, and a probe for the baselines."""

import numpy as np
import probes
from gymnasium import spaces

from hybridrl.algorithms.minibatch import Minibatch, Normalizers
from hybridrl.data.buffers.mixed_buffer import MixedBuffer, OfflineRatioSchedule
from hybridrl.data.buffers.n_step_batches import NStepBatch
from hybridrl.data.buffers.transition_buffers import OfflineBuffer, ReplayBuffer
from hybridrl.envs.gym_spaces import describe_spaces
from hybridrl.nets.features import Features
from hybridrl.nets.value_normalizer import ValueNormalizer

IDENTITY = Normalizers(Features({}, {}), ValueNormalizer(0.0, 1.0))


def create_rule(rule_type, config, action_space):
    return rule_type(describe_spaces(spaces.Discrete(1), action_space), config)


def create_sources(dataset, capacity=1000):
    return MixedBuffer(
        OfflineBuffer(dataset.table), ReplayBuffer(dataset.spaces, capacity), OfflineRatioSchedule(0.5)
    )


def create_constant_q_network(values):
    """A dueling network with no hidden layer."""
    bias = np.float32([np.mean(values), *values])
    return {"head": {"weight": np.zeros((1, len(bias)), np.float32), "bias": bias}}


def create_batch(actions, rewards, ends=False, masks=None, from_log=True, weight=1.0, extras=None):
    """One n-step sequence. `masks` applies at each of its steps."""
    length = len(actions)
    is_last = np.arange(length)[None] == length - 1
    windows = NStepBatch(
        {"": np.zeros((1, length + 1), int)},
        None if masks is None else np.tile(np.array(masks, bool), (1, length + 1, 1)),
        np.array([actions]),
        np.array([rewards]),
        terminations=is_last & ends,
        continues=~is_last,
    )
    return Minibatch(windows, np.array([weight]), np.array([from_log]), np.ones(1), extras)


def make_extrapolation_probe():
    """The dataset has only action 0. Its value is below the initial output, so others look better."""
    return probes.Scripted([[(0, 1), (-9, None)], [(0, 2), (-9, None)], [(-1, None), (-9, None)]])
