"""The backward pass, on offline datasets with known Q-values."""

import numpy as np
import pytest
from algorithms.hyq_support import (
    SPACES,
    fit_hyq,
    fit_q_table,
    make_mixed_buffer,
    make_policy_input,
    make_transitions,
)
from gymnasium.spaces import Box, Discrete

from hybridrl import InputError
from hybridrl.algorithms.hyq import HyQ
from hybridrl.algorithms.learner import TaskSpec
from hybridrl.envs.gym_spaces import describe_spaces

HORIZON = 5
ORACLES = [
    "tabular",
    "linear",
    "latent",
    *(pytest.param(name, marks=pytest.mark.slow) for name in ("mlp", "trees")),
]


def make_random_mdp(seed, scale=1.0):
    """Return rows with every outcome in its exact proportion, their terminations, and the exact Q*."""
    rng = np.random.default_rng(seed)
    shape = (HORIZON, 4, 3, 6)  # Each cell has six equally likely outcomes.
    next_states, terminations = rng.integers(4, size=shape), rng.random(shape) < 0.2
    rewards = (scale * rng.normal(size=shape)).astype(np.float32)
    optimal, value = np.zeros(shape[:3]), np.zeros(4)
    for step in reversed(range(HORIZON)):
        optimal[step] = (rewards[step] + ~terminations[step] * value[next_states[step]]).mean(-1)
        value = optimal[step].max(-1)
    tuples = [(*cell[:3], rewards[cell], next_states[cell]) for cell in np.ndindex(shape)]
    return tuples, terminations.ravel(), optimal


@pytest.mark.parametrize(("seed", "scale"), [(0, 1), (1, 1), (2, 1e-8), (3, 1e8)])
def test_tabular_fitting_equals_dynamic_programming(seed, scale):
    tuples, terminations, optimal = make_random_mdp(seed, scale)
    fitted = fit_q_table(
        make_mixed_buffer(make_transitions(*tuples, terminations=terminations)), HORIZON, oracle="tabular"
    )
    np.testing.assert_allclose(fitted, optimal, atol=1e-12 * scale)


@pytest.mark.parametrize("ratio", [0.2, 0.5])
def test_one_hot_linear_equals_tabular_in_unseen_cells_too(ratio):
    offline, online = make_random_mdp(0)[0][::11], make_random_mdp(1)[0][::17]
    assert len({row[:3] for row in offline + online}) < HORIZON * 4 * 3
    sources = make_mixed_buffer(make_transitions(*offline), online, ratio)
    tabular, linear = (fit_q_table(sources, HORIZON, oracle=oracle) for oracle in ("tabular", "linear"))
    np.testing.assert_allclose(linear, tabular, atol=1e-4)


def test_offline_ratios_of_one_and_zero_use_a_single_buffer():
    offline, online = make_transitions(*make_random_mdp(0)[0]), make_random_mdp(1)[0]
    offline_only, online_only = (
        fit_q_table(make_mixed_buffer(offline), HORIZON),
        fit_q_table(make_mixed_buffer(None, online), HORIZON),
    )
    assert not np.allclose(offline_only, online_only)
    np.testing.assert_array_equal(
        fit_q_table(make_mixed_buffer(offline, online, offline_ratio=1), HORIZON), offline_only
    )
    np.testing.assert_array_equal(
        fit_q_table(make_mixed_buffer(offline, online, offline_ratio=0), HORIZON), online_only
    )


@pytest.mark.parametrize("oracle", ORACLES)
@pytest.mark.parametrize("online_rows", [1, 30, 3000])
def test_the_offline_ratio_does_not_depend_on_the_online_row_count(oracle, online_rows):
    sources = make_mixed_buffer(
        make_transitions(*[(0, 0, 0, 1, 0)] * 30), [(0, 0, 0, 0, 0)] * online_rows, offline_ratio=0.3
    )
    tolerance = {"mlp": 0.03}.get(oracle, 1e-4)
    assert fit_q_table(sources, 1, oracle=oracle)[0, 0, 0] == pytest.approx(0.3, abs=tolerance)


def test_bellman_error_is_reported_for_each_buffer():
    offline, online = make_transitions((0, 0, 0, 4, 0)), [(0, 0, 0, 0, 0)] * 3
    learner, state = fit_hyq(make_mixed_buffer(offline, online, offline_ratio=0.25), 1)
    expected = {"updates": 1, "bellman_error_offline": 9, "bellman_error_online": 1}
    assert learner.metrics(state) == pytest.approx(expected)
    learner, state = fit_hyq(make_mixed_buffer(offline, online, offline_ratio=1), 1)
    assert "bellman_error_online" not in learner.metrics(state)


def test_a_truncation_bootstraps_except_at_the_last_step_and_a_termination_never_does():
    offline = make_transitions(
        (0, 0, 0, 1, 1),
        (0, 0, 1, 1, 1),
        (1, 1, 0, 10, 2),
        (2, 2, 0, 100, 3),  # Past the horizon.
        terminations=np.array([False, True, False, False]),
        truncations=np.array([True, False, True, False]),
    )
    values = fit_q_table(make_mixed_buffer(offline), 2)
    assert (values[0, 0, 0], values[0, 0, 1], values[1, 1, 0]) == pytest.approx((11, 1, 10))


def test_masks_apply_in_the_target_and_when_acting():
    allowed, next_allowed = np.ones((3, 3), bool), np.array([[True, False, True]] * 3)
    tuples = (1, 1, 0, 1, 2), (1, 1, 1, 5, 2), (0, 0, 0, 0, 1)
    assert fit_q_table(make_mixed_buffer(make_transitions(*tuples)), 2)[0, 0, 0] == 5
    sources = make_mixed_buffer(
        make_transitions(*tuples, action_masks=allowed, next_action_masks=next_allowed)
    )
    assert fit_q_table(sources, 2)[0, 0, 0] == 1

    learner, state = fit_hyq(sources, 2)
    rng, masked = np.random.default_rng(0), make_policy_input([1] * 300, 1, np.tile(next_allowed, (100, 1)))
    assert set(learner.policy(state).choose(masked, rng)) == {0}
    assert set(learner.behaviour(state).choose(masked, rng)) == {0, 2}


def test_spaces_need_not_start_at_zero():
    spaces = describe_spaces(Discrete(2, start=-5), Discrete(3, start=7))
    sources = make_mixed_buffer(make_transitions((0, -5, 8, 1, -5), (0, -4, 9, 1, -5)), spaces=spaces)
    learner, state = fit_hyq(sources, 1, spaces, epsilon=0)
    for policy in (learner.policy(state), learner.behaviour(state)):
        assert policy.choose(make_policy_input([-5, -4]), np.random.default_rng(0)).tolist() == [8, 9]


@pytest.mark.parametrize("oracle", ORACLES)
@pytest.mark.parametrize("reward", [-3, 3])
def test_an_untried_action_has_a_lower_value_than_the_offline_action(oracle, reward):
    values = fit_q_table(
        make_mixed_buffer(make_transitions((0, 0, 1, reward, 1), (1, 1, 1, reward, 2))), 2, oracle=oracle
    )
    assert values[0, 0].argmax() == values[1, 1].argmax() == 1


def test_a_step_without_rows_reuses_the_next_function_and_a_single_buffer_gets_all_the_weight():
    sources = make_mixed_buffer(make_transitions((0, 0, 0, 1, 1)), [(2, 1, 2, 5, 0)])
    values = fit_q_table(sources, 4)
    assert (values[0, 0, 0], values[1, 1, 2], values[2, 1, 2]) == (6, 5, 5)
    assert not values[3].any()


def test_steps_past_the_horizon_act_as_the_last_one():
    policy = fit_hyq(make_mixed_buffer(make_transitions((0, 0, 1, 1, 0), (1, 0, 2, 1, 0))), 2)[1].policy
    assert [policy.choose(make_policy_input([0], step), None)[0] for step in (0, 1, 2, 999)] == [1, 2, 2, 2]


def test_collection_breaks_ties_at_random_and_the_saved_policy_does_not():
    learner, state = fit_hyq(
        make_mixed_buffer(make_transitions((0, 0, 1, 1, 0), (0, 0, 2, 1, 0))), 1, epsilon=0
    )
    rng, inputs = np.random.default_rng(0), make_policy_input([0] * 100)
    assert set(learner.behaviour(state).choose(inputs, rng)) == {1, 2}
    assert set(learner.behaviour(state).choose(make_policy_input([3] * 100), rng)) == {0, 1, 2}
    assert set(learner.policy(state).choose(inputs, rng)) == {1}


def test_a_dataset_without_time_steps_is_rejected():
    with pytest.raises(InputError, match="algo='deep-hyq'"):
        fit_hyq(make_mixed_buffer(make_transitions((0, 0, 0, 1, 1), (0, 2, 0, 1, 3), steps=None)), 2)


def test_the_horizon_is_the_given_one_or_else_the_time_limit():
    assert HyQ(TaskSpec(SPACES, 3, 9), HyQ.Config()).horizon == 3
    assert HyQ(TaskSpec(SPACES, None, 9), HyQ.Config()).horizon == 9
    with pytest.raises(InputError, match="horizon"):
        HyQ(TaskSpec(SPACES, None, None), HyQ.Config())


def test_continuous_actions_are_rejected():
    with pytest.raises(InputError, match="Discrete action"):
        HyQ(TaskSpec(describe_spaces(Discrete(2), Box(0, 1, (1,))), 3, None), HyQ.Config())
