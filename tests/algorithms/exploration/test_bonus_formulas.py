from dataclasses import replace

import numpy as np
import pytest
from algorithms.hyq_support import SPACES, make_mixed_buffer, make_policy_input, make_transitions
from gymnasium.spaces import Box

from hybridrl.algorithms.catalogue import select_learner_factory
from hybridrl.algorithms.exploration.bonus import SplitPolicy
from hybridrl.algorithms.exploration.distillation import NoveltyBonus
from hybridrl.algorithms.learner import TaskSpec
from hybridrl.core.errors import InputError
from hybridrl.data.buffers.n_step_batches import sample_batches
from hybridrl.envs.gym_spaces import describe_spaces
from hybridrl.nets.features import Features
from hybridrl.nets.novelty import ROWS_PER_UPDATE, RndNoveltyModel, normalize_errors
from hybridrl.oracles.catalogue import build_oracle
from hybridrl.oracles.novelty import EllipticalEstimator
from hybridrl.oracles.oracle import OracleConfig

FIRST_STEP, SECOND_STEP = (0, 0, 0, 0, 1), (1, 1, 0, 2, 2)


def build(algo="hyq", spaces=SPACES, horizon=2, **settings):
    problem, settings = TaskSpec(spaces, horizon, None), {"bonus": 1} | settings
    kind = select_learner_factory(algo, problem, settings)
    return kind(problem, kind.Config(**settings))


def fit(sources, **settings):
    learner, rng = build(**settings), np.random.default_rng(0)
    state = learner.update(learner.init(sources, rng), sources, rng)
    return learner.policy(state), state.explorer.policy


def box(width):
    return replace(SPACES, observation=describe_spaces(Box(-1, 1, (width,)), Box(-1, 1)).observation)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{}, {"oracle": "linear"}, {"bonus_kind": "elliptical"}, {"oracle": "trees", "bonus_kind": "counts"}],
)
def test_optimistic_values_count_both_sources(settings):
    base, explorer = fit(
        make_mixed_buffer(make_transitions(FIRST_STEP, SECOND_STEP, SECOND_STEP), [SECOND_STEP]), **settings
    )
    # Values span 0 to 2, so the ceiling is 4, as is the way to it. Three visits give (3 · 2 + 4) / 4.
    assert explorer.values(make_policy_input([1, 3], 1)) == pytest.approx(
        np.array([[2.5, 4, 4], [4, 4, 4]]), abs=1e-4
    )
    assert explorer.values(make_policy_input([0], 0))[0] == pytest.approx([4, 4, 4], abs=1e-4)
    assert base.values(make_policy_input([0], 0))[0] == pytest.approx([2, 0, 0], abs=1e-4)


def test_terminations_and_masks_hide_the_untried_and_empty_steps_do_not():
    masks = np.array([[True, False, False]] * 3)
    ends = np.array([False, True, False])
    dataset = make_transitions(FIRST_STEP, SECOND_STEP, (1, 1, 1, 0, 2), terminations=ends)
    _, explorer = fit(make_mixed_buffer(dataset), horizon=3, bonus=0.5)  # The ceiling is 3.
    assert explorer.values(make_policy_input([1], 1))[0].tolist() == [2.5, 3, 3]
    _, explorer = fit(
        make_mixed_buffer(replace(dataset, action_masks=masks, next_action_masks=masks)), horizon=3, bonus=0.5
    )
    assert explorer.values(make_policy_input([0], 0))[0].tolist() == [2.75, 3, 3]


@pytest.mark.slow
@pytest.mark.parametrize("oracle", ["tabular", "linear", "latent", "mlp", "trees"])
@pytest.mark.parametrize("reward", [-500, 0, 0.001])
def test_an_untried_action_is_the_best_with_every_oracle(oracle, reward):
    dataset = make_transitions(
        *[(step, step, action, reward, step + 1) for step in (0, 1) for action in (0, 1)] * 5
    )
    _, explorer = fit(make_mixed_buffer(dataset), oracle=oracle)
    values = explorer.values(make_policy_input([0]))[0]
    assert values[2] == pytest.approx(values.max())
    values = explorer.values(make_policy_input([1], 1))[0]
    assert values[2] > values[:2].max()


def test_the_ellipse_of_real_features():
    spaces = box(1)
    oracle = build_oracle(spaces, Features.fit(spaces.observation, None), OracleConfig("linear"))
    seen = replace(make_transitions(*[FIRST_STEP] * 3), observations={"": np.ones((3, 1))})
    novelty = (
        EllipticalEstimator(oracle, 1)
        .at_step(None, oracle, None, seen)
        .compute_novelty({"": np.array([[1.0], [-1], [0]])})
    )
    # With the constant, these lie along the three rows, across them, and halfway between.
    assert novelty == pytest.approx(np.array([[1 / 4, 1, 1], [1, 1, 1], [5 / 8, 1, 1]]))


def test_errors_become_novelty_on_a_logarithmic_scale():
    assert normalize_errors(np.array([0, 0.01, 0.1, 1, 7]), 0.01) == pytest.approx([0, 0, 0.25, 1, 1])


@pytest.mark.slow
def test_distillation_knows_only_the_states_and_actions_that_it_was_shown():
    rng = np.random.default_rng(0)
    novelty_model = RndNoveltyModel.create(box(2).observation, 2, rng)
    for _ in range(32):
        novelty_model = novelty_model.update(
            {"": rng.normal(0, 100, (ROWS_PER_UPDATE, 2))}, np.zeros(ROWS_PER_UPDATE, int), rng
        )
    near = {"": rng.normal(0, 50, (100, 2))}
    known, untried = novelty_model.compute_novelty(near).mean(0)
    assert known < 0.02 and untried > 0.5
    assert novelty_model.compute_novelty({"": near[""] + 600})[:, 0].mean() > 0.3
    assert novelty_model.compute_novelty({"": near[""][:5]}) == pytest.approx(
        novelty_model.compute_novelty(near)[:5], abs=1e-3
    )  # Uncompiled.


class FixedNovelty:
    def compute_novelty(self, observations):
        return np.array([[0, 0, 0], [0.25, 0.5, 1], [1, 1, 1], [0, 0, 0]])[observations[""]]


def test_minibatches_get_the_bonus_of_the_best_allowed_next_action():
    masks = np.array([[True, True, False]] * 2)
    fields = {"action_masks": masks, "next_action_masks": masks, "episode_ids": np.zeros(2, int)}
    sources = make_mixed_buffer(
        make_transitions((0, 0, 0, 5, 1), SECOND_STEP, terminations=np.array([False, True]), **fields)
    )
    rng, bonus = (
        np.random.default_rng(0),
        NoveltyBonus(FixedNovelty(), weight=3, reward_power=1, reward_scale=10),
    )
    batches = bonus.transform_batch(sample_batches(sources, (2, 32), 2, rng), sources, rng)
    expected = np.array([[0.5 + 3 * 0.5, 0.2], [0.2, 0.2]])[batches.row_indices]
    assert batches.windows.rewards == pytest.approx(expected)
    assert bonus.get_max_reward(sources) == 0.5 + 3
    assert sources.log.table.rewards.tolist() == [5, 2]


class ConstantPolicy(int):
    def choose(self, policy_input, rng):
        return np.full(len(policy_input.steps), self)


def test_the_explorer_keeps_its_episodes_when_others_end():
    policy = SplitPolicy(ConstantPolicy(1), ConstantPolicy(0), 2)
    actions = [policy.choose_with_state(make_policy_input([0] * live), {}, None)[0] for live in (4, 2)]
    assert [row.tolist() for row in actions] == [[1, 1, 0, 0], [1, 1]]


def test_each_group_advances_its_own_policy_state():
    class StepCounter(int):
        def create_state(self, row_count):
            return {"total": np.zeros(row_count)}

        def choose_with_state(self, policy_input, state, rng):
            return state["total"], {"total": state["total"] + self}

    policy = SplitPolicy(StepCounter(1), StepCounter(10), 1)
    state = policy.create_state(3)
    for _ in range(3):
        actions, state = policy.choose_with_state(make_policy_input([0] * 3), state, None)
    assert actions.tolist() == [2, 20, 20]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"spaces": box(2), "bonus_kind": "counts"}, "hold a Box"),
        ({"spaces": box(4000), "oracle": "linear"}, "96,000,000 here"),
        ({"algo": "deep-hyq", "bonus_kind": "elliptical"}, "needs algo='hyq'"),
        ({"algo": "deep-hyq", "spaces": box(600), "bonus_kind": "counts"}, "up to 512 inputs"),
    ],
)
def test_a_kind_that_does_not_fit_is_rejected(settings, cause):
    with pytest.raises(InputError, match=cause):
        build(**settings)
