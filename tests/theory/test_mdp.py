"""Dynamic programming against brute force, sampling against dynamic programming, and input validation."""

import itertools
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import hybridrl
from hybridrl import InputError, theory
from hybridrl.theory import MDP


@pytest.mark.parametrize("seed", range(3))
def test_values_and_occupancies_are_sums_over_all_trajectories(seed):
    mdp = theory.random_mdp(3, 2, 3, seed=seed)
    policy = np.random.default_rng(seed).dirichlet([1, 1], (3, 3))
    value, occupancy = 0, np.zeros(mdp.shape)
    for path in itertools.product(np.ndindex(3, 2), repeat=3):
        states, actions = np.transpose(path)
        cells = (np.arange(3), states, actions)
        transition_probabilities = mdp.transitions[[0, 1], states[:-1], actions[:-1], states[1:]]
        probability = mdp.start[states[0]] * policy[cells].prod() * transition_probabilities.prod()
        value += probability * mdp.rewards[cells].sum()
        occupancy[cells] += probability
    assert mdp.value(policy) == pytest.approx(value)
    assert mdp.start @ (policy * mdp.q_values(policy))[0].sum(-1) == pytest.approx(value)
    assert mdp.occupancy(policy) == pytest.approx(occupancy)


@pytest.mark.parametrize("seed", range(3))
def test_the_optimum_and_the_best_covered_policy_are_the_best_of_all_policies(seed):
    mdp, rng = theory.random_mdp(3, 2, 3, branching=1, seed=seed), np.random.default_rng(seed)
    policies = np.eye(2)[np.reshape(list(np.ndindex((2,) * 9)), (-1, 3, 3))]
    values = mdp.value(policies)
    assert mdp.optimal_value() == pytest.approx(values.max()) == mdp.value(mdp.optimal_policy())
    assert mdp.residual(mdp.optimal_q()) == pytest.approx(0)

    nu = mdp.occupancy(rng.choice(policies, 2)).mean(0) + 0.1 * (rng.random(mdp.shape) < 0.3)
    nu /= nu.sum((1, 2), keepdims=True)
    covered = ~(mdp.occupancy(policies) * (nu == 0)).any((1, 2, 3))
    best = theory.best_covered_policy(mdp, nu)
    assert mdp.value(best) == pytest.approx(values[covered].max())
    assert np.isfinite(theory.density_ratio(mdp, best, nu))


def test_greedy_ties_are_uniform_or_sampled_once():
    f = np.tile([2.0, 1, 2], (1, 400, 1))
    assert (theory.greedy(f) == [0.5, 0, 0.5]).all()
    drawn = theory.greedy(f, seed=0)[0]
    assert set(drawn.ravel()) == {0, 1}
    assert drawn.mean(0) == pytest.approx([0.5, 0, 0.5], abs=0.08)


def test_policy_may_be_actions_or_omit_the_step_axis():
    mdp = theory.lock_mdp([1, 1, 0])
    assert mdp.value([[1, 0], [1, 0], [0, 0]]) == 1
    assert mdp.value([1, 1]) == 0
    assert mdp.value([[0.25, 0.75], [1, 0]]) == 0.75 * 0.75 * 0.25


def test_generative_model_and_dataset_follow_their_distributions():
    mdp = theory.random_mdp(4, 2, 3, branching=2)
    rewards, next_states = mdp.sample(1, np.full(20_000, 2), 1, seed=0)
    assert (rewards == mdp.rewards[1, 2, 1]).all()
    assert np.bincount(next_states, minlength=4) / 20_000 == pytest.approx(
        mdp.transitions[1, 2, 1], abs=0.015
    )
    assert mdp.transitions[1, 2, 1, next_states].all()

    nu = mdp.occupancy(mdp.uniform_policy())
    dataset = theory.sample_log(mdp, nu, 10_000)
    assert len(dataset) == 30_000
    assert theory.empirical_distribution(mdp, dataset) == pytest.approx(nu, abs=0.02)


@pytest.mark.slow
def test_an_mdp_is_an_environment_that_the_library_trains_on():
    mdp = theory.random_mdp(4, 2, 3)
    check_env(theory.MDPEnv(mdp), skip_render_check=True)
    dataset = theory.sample_log(mdp, mdp.occupancy(mdp.uniform_policy()), 2000)
    run = hybridrl.train(lambda: theory.MDPEnv(mdp), dataset, steps=0, settings={"test_episodes": 500})
    value = mdp.value(theory.policy_table(mdp, run.policy))
    assert (run.summary["algo"], run.summary["log_return_mean"]) == ("hyq", None)
    assert value == pytest.approx(mdp.optimal_value(), abs=0.01)
    assert value == pytest.approx(run.summary["return_mean"], abs=0.05)


def test_toy_text_tasks_have_their_known_values():
    assert theory.from_gymnasium("FrozenLake-v1", 6, is_slippery=False).optimal_value() == 1
    assert theory.from_gymnasium("FrozenLake-v1", 5, is_slippery=False).optimal_value() == 0
    assert theory.from_gymnasium("CliffWalking-v1", 50).optimal_value() == -13  # The goal is terminal.
    taxi = theory.from_gymnasium(next(name for name in gymnasium.registry if name.startswith("Taxi")), 20)
    assert (taxi.shape, taxi.optimal_value()) == ((20, 501, 6), pytest.approx(7.93))


@pytest.mark.slow
def test_the_exact_value_of_a_trained_policy_is_its_return_in_the_real_task():
    mdp = theory.from_gymnasium("FrozenLake-v1", 20)
    dataset = theory.sample_log(mdp, np.append(np.full((16, 4), 1 / 64), np.zeros((1, 4)), axis=0), 1000)
    rows = vars(dataset.transitions())
    terminated = rows["next_observations"] == 16
    rows |= {
        "terminations": terminated,
        "truncations": ~terminated,
        "next_observations": rows["next_observations"] % 16,
    }
    rows = {name: values for name, values in rows.items() if values is not None}
    run = hybridrl.train("FrozenLake-v1", rows, horizon=20, steps=0, settings={"test_episodes": 1000})
    value = mdp.value(theory.policy_table(mdp, run.policy))
    assert 0.1 < value == pytest.approx(run.summary["return_mean"], abs=0.04)


@pytest.mark.slow
def test_collected_dataset_has_its_policys_occupancy_including_terminations():
    lake, dataset = theory.from_gymnasium("FrozenLake-v1", 4), hybridrl.collect("FrozenLake-v1", steps=8000)
    nu = theory.empirical_distribution(lake, dataset)
    assert nu[-1, -1].sum() > 0.1
    assert nu == pytest.approx(lake.occupancy(lake.uniform_policy()), abs=0.04)
    assert theory.transfer_coefficient(lake, lake.uniform_policy(), nu) == pytest.approx(2, rel=0.05)


def test_the_generators_have_their_structure():
    mdp, linear = theory.linear_mdp(7, 3, 4, dimension=2)
    assert linear.spans(mdp.rewards) and linear.spans(np.moveaxis(mdp.transitions, -1, 1))
    low_rank = theory.low_rank_mdp(7, 3, 4, rank=2)
    assert (np.linalg.matrix_rank(low_rank.transitions.reshape(4, 21, 7)) == 2).all()
    sparse = theory.random_mdp(7, 3, 4, branching=2, stationary=True)
    assert ((sparse.transitions > 0).sum(-1) == 2).all() and (
        sparse.transitions == sparse.transitions[0]
    ).all()


def test_an_mdp_keeps_its_own_read_only_copy():
    rewards = np.ones((1, 1))
    mdp = MDP([[[1]]], rewards, [1], horizon=2)
    rewards[:] = 5
    assert mdp.optimal_value() == 2
    with pytest.raises(ValueError, match="read-only"):
        mdp.rewards[0] = 5


LOCK = theory.lock_mdp([0, 1, 0])
UNIFORM_NU = np.full((2, 2), 0.25)
DATASET = theory.sample_log(LOCK, UNIFORM_NU, 20)
ZERO_CLASS = theory.Finite(np.zeros((1, *LOCK.shape)))
INVALID_CALLS = {
    r"transitions\[0, 0\] sums to 0.9": lambda: MDP([[[0.9]]], [[0]], [1], 2),
    r"start\[1\] is a negative": lambda: MDP(LOCK.transitions, LOCK.rewards, [2, -1]),
    "'rewards' contains NaN": lambda: MDP([[[1]]], [[np.nan]], [1], 2),
    "must lie within": lambda: MDP([[[1]]], [[1e300]], [1], 2),
    "rows differ in length": lambda: MDP([[[1]]], [[0], [0, 1]], [1], 2),
    r"must have \(H, S, A, S\) or \(S, A, S\)": lambda: MDP([[1]], [[0]], [1], 2),
    "disagree on S or A": lambda: MDP(np.full((3, 2, 3), 1 / 3), np.zeros((3, 2, 3)), [1, 0, 0], 2),
    "Give a horizon": lambda: MDP([[[1]]], [[0]], [1]),
    "disagree on H": lambda: MDP(LOCK.transitions, LOCK.rewards, LOCK.start, 4),
    "the limit is 10,000": lambda: MDP([[[1]]], [[0]], [1], 10**12),
    "The transitions would have": lambda: theory.random_mdp(10**5, 10, 10),
    "'states' must be an integer": lambda: theory.random_mdp(2.5, 2, 2),
    "'seed' must be an integer": lambda: theory.random_mdp(2, 2, 2, seed=-1),
    "list of actions from 0 to 1": lambda: theory.lock_mdp([0, 2]),
    "integers from 0 to 1": lambda: LOCK.value([0, 2]),
    r"policy\[0\] sums to 0.5": lambda: LOCK.value(UNIFORM_NU),
    "'h' must contain integers": lambda: LOCK.sample(-1, 0, 0, seed=0),
    r"nu\[0\] sums to 2": lambda: theory.density_ratio(LOCK, [0, 0], LOCK.uniform_policy()),
    "No policy stays": lambda: theory.best_covered_policy(LOCK, [[0, 0], [1, 0]]),
    "The class would have": lambda: theory.Finite.product(np.zeros((9, 2, 2)), 30),
    "The features are for": lambda: theory.hyq(
        LOCK, DATASET, 0, function_class=theory.Linear(np.ones((3, 2, 1)))
    ),
    "must be Tabular or Linear, not Finite": lambda: theory.hyq(LOCK, DATASET, 0, function_class=ZERO_CLASS),
    "The class is for": lambda: theory.bellman_rank(theory.lock_mdp([0]), ZERO_CLASS),
    "one of 'Q', 'V'": lambda: theory.bellman_rank(LOCK, ZERO_CLASS, "W"),
    "the limit is 10,000,000": lambda: theory.hyq(LOCK, DATASET, 1000, episodes=10**6),
    "nothing to learn from": lambda: theory.hyq(LOCK, None, 0),
    "must come from sample_log": lambda: theory.pevi(LOCK, None),
    "are not those of": lambda: theory.pevi(MDP([[[1]]], [[0]], [1], 3), DATASET),
    "no transition at step 3": lambda: theory.empirical_distribution(theory.lock_mdp([0] * 4), DATASET),
    "None of 'models'": lambda: theory.model_based_pessimism(LOCK, DATASET, [theory.lock_mdp([1, 1, 1])]),
    "past the horizon": lambda: theory.policy_finetuning(LOCK, DATASET, 1, switch_step=4),
    "'mu' has shape": lambda: theory.psdp(LOCK, [1], episodes=1),
    "positive definite": lambda: theory.LinearSystem([[1]], [[1]], 3, r=[[0]]),
    "must list its dynamics": lambda: theory.from_gymnasium("CartPole-v1"),
    "no time limit": lambda: theory.from_gymnasium("CliffWalking-v1"),
    "Cannot build": lambda: theory.from_gymnasium("Unregistered-v0"),
    "changes this task": lambda: theory.from_gymnasium(
        gymnasium.wrappers.ClipReward(gymnasium.make("FrozenLake-v1"), 0, 0.5)
    ),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_input_is_rejected(message):
    with pytest.raises(InputError, match=message):
        INVALID_CALLS[message]()


@pytest.mark.slow
def test_theory_does_not_import_jax():
    script = (
        "import sys; from hybridrl import theory; theory.hyq(theory.lock_mdp([0]), None, 1);"
        "sys.exit('jax' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
