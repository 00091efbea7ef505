"""Exploration wrappers pass the wrapped policy's state through."""

import numpy as np
import pytest
from filter_policy import SPACES, FilterPolicy, compute_expected_actions

from hybridrl.acting.policies import Boltzmann, EpsilonGreedy, RandomTies, UniformPolicy
from hybridrl.core.protocols import PolicyInput

OBSERVATIONS = np.random.default_rng(0).normal(size=(12, 500, 4)).astype(np.float32)


def roll_out(policy):
    state, rng, actions = policy.create_state(500), np.random.default_rng(1), []
    for step, observations in enumerate(OBSERVATIONS):
        step_actions, state = policy.choose_with_state(
            PolicyInput({"": observations}, np.full(500, step), None), state, rng
        )
        actions.append(step_actions)
    return np.array(actions), state


@pytest.mark.parametrize(
    ("wrapper", "changed_fraction"),
    [
        (EpsilonGreedy(FilterPolicy(), SPACES.action, 0.4), 0.2),
        (EpsilonGreedy(RandomTies(FilterPolicy()), SPACES.action, 0.0), 0),
        (Boltzmann(FilterPolicy(), 1e-9), 0),
        (Boltzmann(FilterPolicy(), 1e9), 0.5),
    ],
)
def test_the_state_advances_whatever_action_is_sampled(wrapper, changed_fraction):
    (actions, state), (greedy_actions, expected_state) = roll_out(wrapper), roll_out(FilterPolicy())
    assert greedy_actions[:, 0].tolist() == compute_expected_actions(OBSERVATIONS[:, 0])
    assert (actions != greedy_actions).mean() == pytest.approx(changed_fraction, rel=0.15)
    np.testing.assert_equal(state, expected_state)


def test_exploration_does_not_modify_an_action_that_the_state_holds():
    class PreviousActionPolicy:
        def create_state(self, row_count):
            return {"action": np.zeros(row_count, np.int64)}

        def choose_with_state(self, policy_input, state, rng):
            return state["action"], state

    actions, state = roll_out(EpsilonGreedy(PreviousActionPolicy(), SPACES.action, 1.0))
    assert actions.any()
    assert not state["action"].any()


def test_choose_requires_a_stateless_policy():
    arguments = PolicyInput({"": OBSERVATIONS[0]}, np.zeros(500, int), None), np.random.default_rng(0)
    assert set(EpsilonGreedy(UniformPolicy(SPACES.action), SPACES.action, 0.5).choose(*arguments)) == {0, 1}
    with pytest.raises(TypeError, match="FilterPolicy is stateful"):
        EpsilonGreedy(FilterPolicy(), SPACES.action, 0.5).choose(*arguments)
