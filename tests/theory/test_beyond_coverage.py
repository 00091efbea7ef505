"""Reward-agnostic fine-tuning, FTPedel and their coefficients."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest

from hybridrl import InputError, theory
from hybridrl.data.dataset import Dataset
from hybridrl.experiments import beyond_coverage
from hybridrl.theory import MDP, Linear
from hybridrl.theory.datasets import subtract_reward_offsets
from hybridrl.theory.methods import reward_agnostic
from hybridrl.theory.mixtures import Mixture, design_mixture, roll_out_mixture

SEEDS = pytest.mark.parametrize("seed", range(3))
LOCK = theory.lock_mdp([1, 0, 1])
ONE_HOT = Linear(np.eye(4).reshape(2, 2, 4))


def enumerate_policies(mdp):
    choices = itertools.product(range(mdp.actions), repeat=mdp.horizon * mdp.states)
    return np.eye(mdp.actions)[np.reshape(list(choices), (-1, mdp.horizon, mdp.states))]


def sample_sparse_distribution(mdp, seed):
    rng = np.random.default_rng(seed)
    weights = rng.random(mdp.shape) * (rng.random(mdp.shape) < 0.6)
    weights[:, 0, 0] += 0.1
    return weights / weights.sum((1, 2), keepdims=True)


@SEEDS
def test_partial_concentrability_equals_a_search_over_all_excluded_sets(seed):
    mdp = theory.random_mdp(3, 2, 2, seed=seed)
    policy, nu = theory.epsilon_greedy(mdp.optimal_policy(), 0.5), sample_sparse_distribution(mdp, seed)
    d = mdp.occupancy(policy).ravel()
    ratios = np.divide(d, nu.ravel(), out=np.full(len(d), np.inf), where=nu.ravel() > 0)
    is_excluded = np.array(list(itertools.product([False, True], repeat=len(d))))
    for sigma in np.linspace(0, 1, 21):
        is_feasible = is_excluded @ d <= sigma * mdp.horizon + 1e-12
        expected = np.where(is_excluded, 0, ratios).max(1)[is_feasible].min()
        assert theory.partial_concentrability(mdp, policy, nu, sigma) == pytest.approx(expected)
    assert theory.partial_concentrability(mdp, policy, nu, 0) == theory.density_ratio(mdp, policy, nu)


@SEEDS
def test_the_offline_to_online_coefficient_equals_a_search_over_all_policies(seed):
    mdp, linear = theory.linear_mdp(2, 2, 2, dimension=3, seed=seed)
    policies, nu = enumerate_policies(mdp), sample_sparse_distribution(mdp, seed)
    values, phi = mdp.value(policies), linear.features.reshape(4, 3)
    targets = mdp.occupancy(policies).reshape(-1, 2, 4) @ phi
    targets /= np.maximum(values.max() - values, 0.05)[:, None, None]

    def search_policies(step):
        """Markov policies reach every occupancy of a mixture. The search narrows around its best point."""
        centre, rng = np.full(4, 0.5), np.random.default_rng(0)
        for radius in 0.85 ** np.arange(30):
            offsets = rng.uniform(-1, 1, (400, 4)) * np.linspace(0, 1, 400)[:, None]
            candidates = (centre + radius * offsets).clip(1e-6, 1 - 1e-6)
            occupancies = mdp.occupancy(np.stack([candidates, 1 - candidates], -1).reshape(-1, 2, 2, 2))
            counts = (10 * nu + 30 * occupancies)[:, step].reshape(-1, 1, 4)
            inverses = np.linalg.inv(phi.T * counts @ phi)
            worst = (targets[:, step] @ inverses * targets[:, step]).sum(-1).max(-1)
            centre = candidates[worst.argmin()]
        return worst.min()

    coefficients = theory.offline_to_online_coefficient(
        mdp, policies, nu, linear, tuples=10, episodes=30, epsilon=0.05
    )
    assert coefficients == pytest.approx([search_policies(0), search_policies(1)], rel=0.005)


def test_the_offline_to_online_coefficient_of_a_bandit_has_a_closed_form():
    bandit = MDP(np.ones((1, 3, 1)), [[1, 0.5, 0]], [1], horizon=1)

    def compute(nu, tuples, episodes):
        return theory.offline_to_online_coefficient(
            bandit,
            enumerate_policies(bandit),
            [nu],
            Linear(np.eye(3)[None]),
            tuples=tuples,
            episodes=episodes,
            epsilon=0.1,
        )[0]

    # The best design gives each arm samples in proportion to 1 / max{ε, gap}², which is 100, 4 and 1.
    assert compute([1, 0, 0], 0, 50) == pytest.approx(105 / 50, rel=1e-3)
    assert compute([1, 0, 0], 10_000, 50) == pytest.approx(5 / 50, rel=1e-3)
    assert compute([0.5, 0.25, 0.25], 100, 0) == pytest.approx(100 / 50)
    assert compute([0.5, 0.5, 0], 100, 0) == math.inf


def test_the_exploration_design_is_uniform_over_a_tree_with_unequal_branches():
    # Action 0 leads to state 1, and the others to state 2. State 3 stands for the sink.
    model = MDP(np.tile(np.eye(4)[[1, 2, 2, 2]], (4, 1, 1)), np.zeros((4, 4)), np.eye(4)[0], horizon=2)
    loss = reward_agnostic.create_exploration_loss(1e-9, np.array([0, 1]))
    mixture = design_mixture(model, loss, iterations=100, tolerance=0.01)
    occupancy = np.tensordot(mixture.weights, model.occupancy(mixture.policies), 1)
    assert occupancy[1, 1:3] == pytest.approx(np.full((2, 4), 1 / 8), abs=0.003)


def test_the_imitation_design_of_a_bandit_covers_the_offline_distribution():
    bandit, nu = MDP(np.ones((1, 3, 1)), np.zeros((1, 3)), [1], horizon=1), np.array([[[0.7, 0.3, 0]]])
    mixture = design_mixture(bandit, reward_agnostic.create_imitation_loss(1e-9, nu), 100, 0.001)
    assert (nu / np.tensordot(mixture.weights, mixture.policies, 1)).max() < 1.1  # The optimum is 1.


def test_a_mixture_keeps_one_policy_for_each_episode():
    mixture = Mixture(np.array([LOCK.policy([0, 0]), LOCK.policy([1, 1])]), np.array([0.3, 0.7]))
    rows = roll_out_mixture(LOCK, mixture, 10, np.random.default_rng(0))
    assert np.bincount(rows.episode_ids, rows.actions).tolist() == [0] * 3 + [3] * 7


def test_reward_agnostic_collection_reads_no_reward(monkeypatch):
    mdp = theory.random_mdp(4, 3, 3, seed=0)
    log = theory.sample_log(mdp, sample_sparse_distribution(mdp, 0), 200)

    class RewardlessMdp(MDP):
        """It has no reward table, and its sampled rewards are NaN."""

        def sample(self, *arguments):
            return np.full(len(arguments[0]), np.nan), mdp.sample(*arguments)[1]

    rewardless = RewardlessMdp(mdp.transitions, mdp.rewards, mdp.start)
    del rewardless.rewards
    rewardless_log = Dataset.from_transitions(
        replace(log.table.take(slice(None)), rewards=np.zeros(len(log.table), np.float32)), mdp.spaces
    )

    class PlanningStartedError(Exception):
        pass

    def stop_before_planning(rows, horizon):
        raise PlanningStartedError(np.array([rows.steps, rows.observations[""], rows.actions]))

    monkeypatch.setattr(reward_agnostic, "_compute_reward_offsets", stop_before_planning)
    collected = []
    for arguments in ((mdp, log), (rewardless, rewardless_log)):
        with pytest.raises(PlanningStartedError) as error:
            theory.reward_agnostic_finetuning(*arguments, 90)
        collected.append(error.value.args[0])
    assert np.array_equal(*collected)


@SEEDS
def test_reward_agnostic_finetuning_solves_a_lock_that_uniform_actions_would_not(seed, monkeypatch):
    # 1 in 65,536 uniform episodes reaches the reward.
    mdp, sizes = theory.lock_mdp([1, 3, 2, 1, 0, 3, 2, 2], actions=4), []
    sample = mdp.sample
    monkeypatch.setattr(mdp, "sample", lambda h, *arguments: sizes.append(len(h)) or sample(h, *arguments))
    trace = theory.reward_agnostic_finetuning(mdp, None, 2401, seed=seed)
    assert mdp.value(trace.policy) == 1
    assert trace.steps.tolist() == [0, sum(sizes)] == [0, 2401 * 8]


@pytest.mark.slow
def test_a_log_that_misses_the_optimal_path_saves_episodes_where_hyq_fails():
    config = beyond_coverage.CoverageConfig()
    mdp, linear = beyond_coverage.create_task(config)
    assert linear.spans(mdp.rewards) and linear.spans(np.moveaxis(mdp.transitions, -1, 1))
    nu = beyond_coverage.create_distribution(2)
    log, min_value = theory.sample_log(mdp, nu, 60_000), mdp.optimal_value() - config.epsilon
    assert theory.density_ratio(mdp, mdp.optimal_policy(), nu) == math.inf
    assert mdp.value(theory.hyq(mdp, log, 2, episodes=5000, epsilon=0.1).policy) < min_value
    assert mdp.value(theory.reward_agnostic_finetuning(mdp, log, 3000).policy) > min_value

    # Every choice at the noisy steps, with the lock opened or left at once.
    policies = np.tile(mdp.optimal_policy(), (72, 1, 1, 1))
    policies[:, :2] = np.eye(6)[np.indices((2, 6, 6)).reshape(3, -1).T[:, 1:, None]]
    policies[:36, 2] = np.eye(6)[0]
    hybrid, online = (theory.ftpedel(mdp, data, policies, linear, config.epsilon) for data in (log, None))
    assert min(mdp.value(hybrid.policy), mdp.value(online.policy)) > min_value
    assert 0 < 3 * hybrid.steps[-1] < online.steps[-1]


@SEEDS
def test_ftpedel_collects_nothing_if_the_features_are_covered(seed):
    mdp, linear = theory.linear_mdp(4, 2, 2, dimension=2, seed=seed)
    nu = np.tile([0.25, 0], (4, 1))  # It lacks action 1.
    trace = theory.ftpedel(
        mdp, theory.sample_log(mdp, nu, 50_000, seed), enumerate_policies(mdp), linear, 0.2
    )
    assert not trace.steps.any()
    assert mdp.value(trace.policy) == pytest.approx(mdp.optimal_value(), abs=0.01)


def test_ftpedel_takes_the_samples_of_its_stopping_rule_and_eliminates_early():
    bandit = MDP(np.ones((1, 2, 1)), [[1, 0]], [1], horizon=1)
    arguments = enumerate_policies(bandit), Linear(np.eye(2)[None]), 0.001
    log = theory.sample_log(bandit, [[1, 0]], 1000)
    # Round 1 needs β / ε² = 40 samples of each arm, and keeps a gap of 1. Round 2 needs 160.
    trace = theory.ftpedel(bandit, log, *arguments, beta=10, batch_growth=0.001)
    assert trace.steps.tolist() == [0, 40, 200]
    assert theory.ftpedel(bandit, None, *arguments, beta=10, batch_growth=0.001).steps.tolist() == [
        0,
        80,
        400,
    ]


@pytest.mark.parametrize("offset", [-4096, 4096])
def test_ftpedel_ignores_a_constant_added_to_the_rewards(offset):
    bandit = MDP(np.ones((1, 2, 1)), [[offset + 1, offset]], [1], horizon=1)
    for nu in np.eye(2):  # The ridge biases the arm that the log lacks the most.
        log = theory.sample_log(bandit, [nu], 1000)
        trace = theory.ftpedel(bandit, log, enumerate_policies(bandit), Linear(np.eye(2)[None]), 0.5)
        assert bandit.value(trace.policy) == offset + 1


@pytest.mark.parametrize("offset", [-1024, 1024])
def test_reward_agnostic_finetuning_ignores_a_constant_added_to_the_rewards(offset):
    shifted = MDP(LOCK.transitions, LOCK.rewards + offset, LOCK.start)
    trace = theory.reward_agnostic_finetuning(shifted, None, 300)
    assert LOCK.value(trace.policy) == 1
    assert LOCK.start @ trace.functions[-1][0].max(-1) == pytest.approx(shifted.optimal_value(), abs=0.2)


def test_a_termination_loses_the_reward_offsets_of_the_steps_that_it_skips():
    rows = roll_out_mixture(LOCK, Mixture(LOCK.policies([0, 0]), np.ones(1)), 1, np.random.default_rng(0))
    rows = replace(rows, rewards=np.zeros(3, np.float32), terminations=np.array([False, True, False]))
    assert subtract_reward_offsets(rows, np.array([1, 2, 4])).rewards.tolist() == [-1, -6, -4]


def test_ftpedel_does_not_shift_rewards_if_the_features_span_no_constant():
    features = np.array([[[1.0, 0], [0, 1], [0.6, 0.6]]])
    bandit = MDP(np.ones((1, 3, 1)), features @ [11, 10], [1], horizon=1)
    log = theory.sample_log(bandit, [[0.5, 0.5, 0]], 10_000)
    trace = theory.ftpedel(bandit, log, enumerate_policies(bandit), Linear(features), 0.5)
    assert bandit.value(trace.policy) == bandit.optimal_value()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: theory.reward_agnostic_finetuning(LOCK, None, 8),
            "'episodes' must be an integer of at least 9",
        ),
        (lambda: theory.reward_agnostic_finetuning(LOCK, None, 10**9), "the limit is"),
        (lambda: theory.reward_agnostic_finetuning(LOCK, "log.csv", 9), "'log' must come from"),
        (
            lambda: theory.ftpedel(LOCK, None, enumerate_policies(LOCK), ONE_HOT, 0),
            "'epsilon' must be above 0",
        ),
        (lambda: theory.ftpedel(LOCK, None, enumerate_policies(LOCK), theory.Tabular(), 1), "must be Linear"),
        (
            lambda: theory.ftpedel(LOCK, None, enumerate_policies(LOCK), ONE_HOT, 0.1, max_episodes=5),
            "max_episodes=5",
        ),
        (lambda: theory.partial_concentrability(LOCK, [0, 0], np.full((2, 2), 0.25), 2), "'sigma'"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises(InputError, match=message):
        call()
