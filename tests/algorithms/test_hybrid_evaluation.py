"""Returns, the hybrid critic and the softmax update, on data small enough to calculate manually."""

import numpy as np
import pytest
from gymnasium.spaces import Discrete

from hybridrl.algorithms.hac import Hac
from hybridrl.algorithms.hnpg import Hnpg, HnpgConfig
from hybridrl.algorithms.learner import TaskSpec
from hybridrl.core.protocols import PolicyInput
from hybridrl.core.transitions import Transitions
from hybridrl.data.buffers.mixed_buffer import MixedBuffer, OfflineRatioSchedule
from hybridrl.data.buffers.rollout import compute_lambda_returns
from hybridrl.data.buffers.transition_buffers import OfflineBuffer, ReplayBuffer
from hybridrl.data.dataset import Dataset
from hybridrl.envs.gym_spaces import describe_spaces

SPACES = describe_spaces(Discrete(2), Discrete(2))
INITIAL_INPUT = PolicyInput({"": np.array([0])}, np.array([0]), None)


def make_transitions(*tuples, episode_ids=None):
    """Each tuple is (step, state, action, reward, next state, terminated)."""
    steps, states, actions, rewards, next_states, terminated = map(np.array, zip(*tuples, strict=True))
    columns = {"": states}, actions, rewards.astype(np.float32), {"": next_states}
    return Transitions(*columns, terminated == 1, np.zeros(len(steps), bool), steps, episode_ids)


def make_replay_buffer(*episodes, capacity=100):
    replay = ReplayBuffer(SPACES, capacity)
    for episode_id, episode in enumerate(episodes):
        for row in episode:
            replay.add(make_transitions(row, episode_ids=np.array([episode_id])))
    return replay


@pytest.mark.parametrize("capacity", [100, 7])
@pytest.mark.parametrize(
    ("trace", "terminated", "expected"),
    [(1, 1, [3, 4, 4]), (1, 0, [4, 6, 8]), (0, 1, [5, 6, 4]), (0.5, 1, [4.25, 5, 4])],
)
def test_returns_of_the_latest_rollout_bootstrap_unless_the_episode_terminated(
    capacity, trace, terminated, expected
):
    earlier = [(step, 0, 0, 100, 0, step == 3) for step in range(4)]
    latest = [(0, 0, 0, 1, 0, 0), (1, 0, 0, 2, 0, 0), (2, 0, 0, 4, 0, terminated)]
    replay = make_replay_buffer(earlier, latest, capacity=capacity)
    latest_rows = replay.get_rows_since(len(earlier))
    returns = compute_lambda_returns(
        replay.table, latest_rows, lambda inputs: np.full(len(inputs.steps), 8), 0.5, trace
    )
    assert returns[np.argsort(replay.table.steps[latest_rows])].tolist() == expected


def make_conflicting_buffers(ratio):
    """State 1 has value 2. From state 0, the offline targets are 3 and 2, and the returns are 9 and 0."""
    offline = make_transitions((0, 0, 0, 1, 1, 0), (0, 0, 1, 0, 1, 0), (1, 1, 0, 0, 1, 1), (1, 1, 1, 4, 1, 1))
    replay = make_replay_buffer(
        [(0, 0, 0, 9, 1, 0), (1, 1, 0, 0, 1, 1)], [(0, 0, 1, -4, 1, 0), (1, 1, 1, 4, 1, 1)]
    )
    offline_buffer = OfflineBuffer(Dataset.from_transitions(offline, SPACES).table)
    return MixedBuffer(offline_buffer, replay, OfflineRatioSchedule(ratio))


def run_iteration(learner, sources):
    rng = np.random.default_rng(0)
    return learner.update(learner.init(sources, rng), sources, rng)


@pytest.mark.parametrize(("ratio", "expected"), [(1, [3, 2]), (0, [9, 0]), (0.75, [4.5, 1.5])])
def test_the_critic_weights_the_offline_td_target_and_the_rollout_return(ratio, expected):
    state = run_iteration(Hac(TaskSpec(SPACES, 2, None), Hac.Config()), make_conflicting_buffers(ratio))
    np.testing.assert_allclose(state.critics[0].values(state.logits.oracle, np.array([0])), [expected])


@pytest.mark.slow
def test_the_network_critic_minimizes_the_same_loss():
    learner = Hnpg(TaskSpec(SPACES, 2, None), HnpgConfig(trace=1, max_kl=1e-6, actor_rows=128))
    state = run_iteration(learner, make_conflicting_buffers(0.75))
    assert learner.compute_state_values(
        state.actor_critics, np.random.default_rng(0), INITIAL_INPUT
    ) == pytest.approx([3], abs=0.15)


@pytest.mark.parametrize("oracle", ["tabular", "linear"])
def test_each_iteration_multiplies_the_policy_by_the_exponential_of_its_critic(oracle):
    learner = Hac(TaskSpec(SPACES, 2, None), Hac.Config(oracle=oracle, step_size=2))
    sources, rng = make_conflicting_buffers(1), np.random.default_rng(0)
    state = learner.update(run_iteration(learner, sources), sources, rng)
    # The first action is always better by 1. η is 2 over the largest range of values: at first step 1's, 4.
    # Then step 0's, which is 1 more than state 1 is worth once its odds are exp(4η) to 1.
    odds = np.exp([2 / 4 + 2 / (1 + 4 / (1 + np.exp(-2))), 0])
    distribution = learner.behaviour(state).get_distribution(INITIAL_INPUT)
    np.testing.assert_allclose(np.exp(distribution.log_probabilities), [odds / odds.sum()], rtol=1e-4)
    actions = learner.behaviour(state).choose(INITIAL_INPUT.take(np.zeros(10_000, int)), rng)
    assert actions.mean() == pytest.approx(1 / odds.sum(), abs=0.015)
