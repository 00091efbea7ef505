from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from algorithms.hyq_support import SPACES, make_mixed_buffer, make_policy_input, make_transitions

import hybridrl
from hybridrl.algorithms.catalogue import select_learner_factory
from hybridrl.algorithms.exploration.aggregation import StateAggregation
from hybridrl.algorithms.exploration.count_based import CellPolicy, find_action_cells, get_cell_actions
from hybridrl.algorithms.exploration.count_model import TERMINAL, CellTransitions, CountModel
from hybridrl.algorithms.learner import TaskSpec
from hybridrl.core.protocols import PolicyInput
from hybridrl.envs.gym_spaces import describe_spaces


def sample_random_walk(row_count=2000):
    points = np.random.default_rng(0).normal(size=(row_count + 1, 2)).cumsum(0)
    return points[:-1], points[1:]


def test_the_cover_holds_every_point_and_ignores_units():
    points, next_points = sample_random_walk()
    aggregation = StateAggregation.fit(points, next_points, 10)
    cells, distances = aggregation.find_cells(points)
    assert distances.max() <= aggregation.radius + 1e-9
    assert 5 <= np.median(np.bincount(cells)) < 10
    units, offset = np.array([2.0**20, 2.0**-20]), np.array([0, 64.0])
    rescaled = StateAggregation.fit(points * units + offset, next_points * units + offset, 10)
    assert np.array_equal(rescaled.find_cells(points * units + offset)[0], cells)

    extended = aggregation.extend(points + 1000)
    assert extended.find_cells(points + 1000)[1].max() <= aggregation.radius
    assert np.array_equal(extended.find_cells(points)[0], cells)


def test_integer_observations_are_not_aggregated():
    points, next_points = (np.rint(array) for array in sample_random_walk(200))
    aggregation = StateAggregation.fit(points, next_points, 10)
    assert aggregation.is_exact and len(aggregation.centres) == len(np.unique(points, axis=0))


def test_noise_gets_few_cells():
    points = np.random.default_rng(0).normal(size=(2001, 2))
    assert len(StateAggregation.fit(points[:-1], points[1:], 3).centres) < 40


def test_novelty_values_solve_the_bellman_equation():
    rng = np.random.default_rng(0)
    columns = rng.integers(4, size=60), rng.integers(2, size=60), rng.integers(TERMINAL, 5, size=60)
    model = CountModel.create(2)
    for rows in (np.s_[:20], np.s_[20:]):
        model = model.add_transitions(CellTransitions(*(column[rows] for column in columns)), 5)
    counts = np.zeros((5, 2, 6))
    np.add.at(counts, columns, 1)
    assert np.array_equal(model.count_visits(), counts.sum(-1))
    novelty, transitions = (1 + counts.sum(-1)) ** -2, counts / np.maximum(counts.sum(-1, keepdims=True), 1)
    values = np.zeros(5)
    for _ in range(300):
        values = (novelty + (1 - novelty) * 0.9 * (transitions[..., :5] @ values)).max(1)
    assert model.compute_novelty_values(novelty, 0.9).max(1) == pytest.approx(values, rel=0.01)


def plan(sources):
    problem, settings = TaskSpec(SPACES, None, None), {"bonus": 1}
    factory = select_learner_factory("deep-hyq", problem, settings)
    explorer = factory(problem, factory.Config(**settings)).explorer
    policy = explorer.behaviour(explorer.update(None, None, sources, np.random.default_rng(0)))

    def select_actions(state):
        policy_input, rng = make_policy_input([state] * 50), np.random.default_rng(0)
        return set(policy.choose_with_state(policy_input, policy.create_state(50), rng)[0].tolist())

    return select_actions


def test_the_explorer_heads_for_what_neither_buffer_covers_whatever_the_rewards():
    # Only action 2 leads from state 0 to state 1, and only there is an action untried.
    offline = [(0, 0, 0, 100, 0), (0, 0, 1, 0, 0), (0, 0, 2, -100, 1), (1, 1, 0, 0, 0)] * 30
    select_actions = plan(make_mixed_buffer(make_transitions(*offline), [(1, 1, 2, 0, 0)] * 30))
    assert (select_actions(0), select_actions(1), select_actions(3)) == ({2}, {1}, {0, 1, 2})


def test_a_masked_action_is_not_novel():
    rows = make_transitions(*[(0, 0, 0, 0, 1), (0, 0, 1, 0, 2), (0, 0, 2, 0, 0), (1, 1, 0, 0, 0)] * 30)
    masks = np.array([[True] * 3, [True, False, False], [True] * 3])
    rows = replace(
        rows, action_masks=masks[rows.observations[""]], next_action_masks=masks[rows.next_observations[""]]
    )
    assert plan(make_mixed_buffer(rows))(0) == {1}


@pytest.mark.parametrize(("radius", "previous_value", "expected"), [(1, 0.6, 0.8), (1, 0.4, 0), (0, 0.6, 0)])
def test_an_action_is_repeated_in_aggregated_states_unless_it_is_much_worse(radius, previous_value, expected):
    spaces = describe_spaces(gym.spaces.Box(-1, 1), gym.spaces.Discrete(2))
    aggregation = StateAggregation(np.zeros(1), np.ones(1), np.zeros((1, 1)), radius)
    policy = CellPolicy(spaces, aggregation, np.array([[1, previous_value]]))
    policy_input = PolicyInput({"": np.zeros((4000, 1))}, np.ones(4000, int), None)
    actions, _ = policy.choose_with_state(policy_input, {"action": np.ones(4000)}, np.random.default_rng(0))
    assert actions.mean() == pytest.approx(expected, abs=0.03)


def test_continuous_actions_are_counted_at_the_bounds_and_their_midpoint():
    space = describe_spaces(
        gym.spaces.Discrete(1), gym.spaces.Box(np.float32([0, -4]), np.float32([1, 8]))
    ).action
    indices = find_action_cells(space, np.float32([[0.1, 2.5], [0.6, 9], [0.9, -3]]))
    assert get_cell_actions(space, indices).tolist() == [[0, 2], [0.5, 8], [1, -4]]


@pytest.mark.slow
def test_the_explorer_climbs_the_mountain_before_any_reward(tmp_path):
    def make_env():
        return gym.wrappers.TransformReward(gym.make("MountainCar-v0", max_episode_steps=500), lambda _: 0)

    settings = {"bonus": 1, "explorer_share": 1, "environments": 2, "check_episodes": 1, "test_episodes": 1}
    path = tmp_path / "experience.npz"
    hybridrl.train(make_env, algo="deep-hyq", steps=4000, settings=settings, save_experience=path)
    assert hybridrl.load_dataset(path).transitions().terminations.any()
