"""The slides' identities on random MDPs, closed forms against brute force, and where the slides are loose."""

import math

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
from hypothesis import given, settings
from hypothesis import strategies as st

from hybridrl import InputError, theory
from hybridrl.theory import Finite, Linear, transfer_coefficient

SLACK = 1 + 1e-7


def for_random_sizes(test):
    """Run `test(rng, states, actions, horizon)` over sizes and seeds."""

    @settings(max_examples=40, deadline=None, derandomize=True, database=None)
    @given(st.integers(0, 2**32), st.integers(1, 6), st.integers(1, 4), st.integers(1, 5))
    def run(seed, states, actions, horizon):
        test(np.random.default_rng(seed), states, actions, horizon)

    return run


def sample_distributions(rng, *shape, zero_fraction=0.0):
    weights = rng.exponential(size=shape) * (rng.random(shape) >= zero_fraction)
    weights[..., 0] += weights.sum(-1) == 0
    return weights / weights.sum(-1, keepdims=True)


def sample_nu(rng, mdp, zero_fraction=0.0):
    return sample_distributions(
        rng, mdp.horizon, mdp.states * mdp.actions, zero_fraction=zero_fraction
    ).reshape(mdp.shape)


def create_function_with_residual(mdp, residual):
    """The f for which 𝒯f − f is `residual`."""
    return theory.MDP(mdp.transitions, mdp.rewards - residual, mdp.start).optimal_q()


def search_transfer_coefficient(mdp, policy, nu, features, rng):
    """C_π from its definition, by numerical search over θ."""
    d = mdp.occupancy(policy)

    def ratio(theta):
        residual = mdp.residual(np.einsum("sad,hd->hsa", features, theta.reshape(mdp.horizon, -1)))
        return -(d * residual).sum() / math.sqrt((nu * residual**2).sum())

    starts = rng.normal(size=(3, mdp.horizon * features.shape[-1])) - 1
    return max(-scipy.optimize.minimize(ratio, start).fun for start in starts)


@for_random_sizes
def test_suboptimality_is_offline_plus_online_error_less_the_slack(rng, *sizes):
    mdp = theory.random_mdp(*sizes, seed=rng)
    f = rng.normal(size=mdp.shape) if rng.random() < 0.5 else rng.integers(-1, 2, mdp.shape)  # With ties.
    split = theory.split_suboptimality(mdp, f, sample_distributions(rng, *mdp.shape, zero_fraction=0.5))
    assert split.suboptimality == pytest.approx(split.offline + split.online - split.slack, abs=1e-9)
    assert split.slack >= 0
    assert split.suboptimality <= split.offline + split.online + 1e-9


def test_split_terms_match_a_worked_example():
    bandit = theory.MDP(np.ones((1, 2, 1)), [[1, 0.25]], [1], horizon=1)
    assert theory.split_suboptimality(bandit, [[[0.5, 2]]], [0]) == (0.75, 0.5, 1.75, 1.5)
    assert theory.squared_bellman_error(bandit, [[[0.5, 2]]], [[0.5, 0.5]]) == (0.5**2 + 1.75**2) / 2
    assert theory.regret(bandit, [[[[0, 1]]], [[[0.5, 0.5]]], [[[1, 0]]]], [0]).tolist() == [
        0.75,
        1.125,
        1.125,
    ]


@for_random_sizes
def test_tabular_coefficient_is_attained_and_never_exceeded(rng, *sizes):
    mdp = theory.random_mdp(*sizes, branching=2, seed=rng)
    policy, nu = sample_distributions(rng, *mdp.shape, zero_fraction=0.3), sample_nu(rng, mdp)
    d, closed = mdp.occupancy(policy), transfer_coefficient(mdp, policy, nu)
    assert closed**2 == pytest.approx((d**2 / nu).sum())
    assert closed**2 <= mdp.horizon * theory.density_ratio(mdp, policy, nu) * SLACK
    assert transfer_coefficient(
        mdp, policy, nu, Finite([create_function_with_residual(mdp, d / nu)])
    ) == pytest.approx(closed)
    assert transfer_coefficient(mdp, policy, nu, Finite(rng.normal(size=(200, *mdp.shape)))) <= closed * SLACK


@pytest.mark.parametrize("seed", range(2))
def test_closed_forms_agree_with_a_search_over_the_class(seed):
    rng = np.random.default_rng(seed)
    mdp, linear = theory.linear_mdp(3, 2, 2, dimension=3, seed=rng)
    policy, nu = sample_distributions(rng, *mdp.shape), sample_nu(rng, mdp)
    for function_class, features in [
        (linear, linear.features),
        (theory.Tabular(), np.eye(6).reshape(3, 2, 6)),
    ]:
        closed = transfer_coefficient(mdp, policy, nu, function_class)
        assert search_transfer_coefficient(mdp, policy, nu, features, rng) == pytest.approx(closed, rel=1e-3)


def test_the_slides_bounds_need_a_root_of_the_horizon():
    mdp, linear = theory.linear_mdp(5, 2, 9, dimension=3)
    policy = mdp.uniform_policy()
    nu = mdp.occupancy(policy)
    assert theory.density_ratio(mdp, policy, nu) == pytest.approx(1)
    assert theory.linear_coverage(mdp, policy, nu, linear).c2 == pytest.approx(1)
    assert transfer_coefficient(mdp, policy, nu) == pytest.approx(3)
    assert transfer_coefficient(mdp, policy, nu, linear) == pytest.approx(3)


@for_random_sizes
def test_linear_coverage_follows_its_definitions(rng, states, actions, horizon):
    dimension = int(rng.integers(1, min(states * actions, 4) + 1))
    mdp, linear = theory.linear_mdp(states, actions, horizon, dimension, seed=rng)
    policy, nu, phi = (
        sample_distributions(rng, *mdp.shape, zero_fraction=0.3),
        sample_nu(rng, mdp),
        linear.features,
    )
    d, (c1, c2, c3) = mdp.occupancy(policy), theory.linear_coverage(mdp, policy, nu, linear)
    worst = np.zeros(mdp.shape)
    for h in range(horizon):
        offline, online = (np.einsum("sa,sai,saj->ij", item[h], phi, phi) for item in (nu, d))
        inverse, mean = np.linalg.inv(offline), np.einsum("sa,sai->i", d[h], phi)
        lengths = np.sqrt(np.einsum("sai,ij,saj->sa", phi, inverse, phi))
        defined = (
            (d[h] * lengths).sum() ** 2,
            scipy.linalg.eigvalsh(online, offline)[-1],
            mean @ inverse @ mean,
        )
        assert (c1[h], c2[h], c3[h]) == pytest.approx(defined, rel=1e-5)
        worst[h] = phi @ inverse @ mean
    closed = transfer_coefficient(mdp, policy, nu, linear)
    assert closed**2 == pytest.approx(c3.sum())
    assert linear.spans(f := create_function_with_residual(mdp, worst))
    assert transfer_coefficient(mdp, policy, nu, Finite([f])) == pytest.approx(closed)
    assert transfer_coefficient(mdp, policy, nu, linear.sample(200, horizon, rng)) <= closed * SLACK


@for_random_sizes
def test_orderings_hold_under_partial_coverage(rng, *sizes):
    mdp, linear = theory.linear_mdp(*sizes, dimension=3, seed=rng)
    policy, nu = (
        sample_distributions(rng, *mdp.shape, zero_fraction=0.5),
        sample_nu(rng, mdp, zero_fraction=rng.random()),
    )
    c1, c2, c3 = theory.linear_coverage(mdp, policy, nu, linear)
    assert (c3 <= c1 * SLACK).all() and (c3 <= c2 * SLACK).all()
    played, plain = sample_distributions(rng, 2, *mdp.shape, zero_fraction=0.5), []
    for function_class in (linear.sample(20, mdp.horizon, rng), linear, theory.Tabular()):
        plain.append(transfer_coefficient(mdp, policy, nu, function_class))
        hybrid = theory.hybrid_transfer_coefficient(mdp, policy, nu, played, function_class)
        assert hybrid <= math.sqrt(2) * plain[-1] * SLACK
    assert plain[0] <= plain[1] * SLACK and plain[1] <= plain[2] * SLACK


def test_hybrid_coefficient_matches_a_worked_example():
    bandit = theory.MDP(np.ones((1, 3, 1)), [[0, 0, 0]], [1], horizon=1)
    first, second, third = np.eye(3).reshape(3, 1, 1, 3)
    assert theory.hybrid_transfer_coefficient(bandit, first, first, second) == math.sqrt(2)
    assert theory.hybrid_transfer_coefficient(bandit, second, first, [second, third]) == 2


def test_coverage_ignores_the_units_of_the_features_and_repeats_of_them():
    mdp, linear = theory.linear_mdp(5, 2, 3, dimension=3)
    other = Linear(linear.features[..., [0, 1, 2, 2]] * [1e-12, 1, 1e12, 5])
    arguments = mdp, mdp.optimal_policy(), mdp.occupancy(mdp.uniform_policy())
    assert np.allclose(theory.linear_coverage(*arguments, other), theory.linear_coverage(*arguments, linear))


@for_random_sizes
def test_finite_coefficient_is_infinite_exactly_when_a_residual_is_undetected(rng, *sizes):
    mdp = theory.random_mdp(*sizes, branching=1, seed=rng)
    policy, nu = (
        sample_distributions(rng, *mdp.shape, zero_fraction=0.6),
        sample_nu(rng, mdp, zero_fraction=0.5),
    )
    residuals = rng.integers(-1, 2, (3, *mdp.shape)) * ((nu == 0) | (rng.random((3, 1, 1, 1)) < 0.5))
    is_undetected = ~(nu * residuals).any((1, 2, 3)) & (
        (mdp.occupancy(policy) * residuals).sum((1, 2, 3)) > 1e-12
    )
    members = Finite([create_function_with_residual(mdp, item) for item in residuals])
    assert math.isinf(transfer_coefficient(mdp, policy, nu, members)) == is_undetected.any()
    assert transfer_coefficient(mdp, policy, nu, Finite([mdp.optimal_q()])) == 0  # 0/0


@for_random_sizes
def test_linear_and_tabular_coefficients_are_infinite_exactly_when_a_residual_is_undetected(
    rng, states, actions, horizon
):
    mdp, linear = theory.linear_mdp(states, actions, horizon, dimension=2, seed=rng)
    policy, nu = (
        sample_distributions(rng, *mdp.shape, zero_fraction=0.6),
        sample_nu(rng, mdp, zero_fraction=rng.random()),
    )
    d, one_hot = mdp.occupancy(policy), np.eye(states * actions).reshape(states, actions, -1)
    for function_class, phi in [(linear, linear.features), (theory.Tabular(), one_hot)]:
        uncovered_part = np.zeros(mdp.shape)  # The mean feature, projected on the null space of Σ_ν.
        for h in range(horizon):
            null_space = scipy.linalg.null_space(phi[nu[h] > 0])
            uncovered_part[h] = phi @ null_space @ null_space.T @ np.einsum("sa,sai->i", d[h], phi)
        assert (nu * uncovered_part**2).sum() < 1e-20
        assert math.isinf(transfer_coefficient(mdp, policy, nu, function_class)) == (
            (d * uncovered_part).sum() > 1e-15
        )


def test_the_coefficient_can_be_finite_where_the_density_ratio_is_not():
    phi = np.array([[[1, 0], [1, 1], [1, -1]]])
    bandit, nu = theory.MDP(np.ones((1, 3, 1)), phi @ [0.5, 0.25], [1], horizon=1), [[1, 0, 0]]
    either = [[0, 0.5, 0.5]]  # It leaves the support of ν in both directions, which cancel in the mean.
    assert theory.density_ratio(bandit, either, nu) == math.inf
    assert transfer_coefficient(bandit, either, nu, Linear(phi)) == pytest.approx(1)
    assert theory.linear_coverage(bandit, either, nu, Linear(phi))[:2] == (math.inf, math.inf)
    assert transfer_coefficient(bandit, [1], nu, Linear(phi)) == math.inf


def test_infinite_class_can_be_unbounded_with_no_undetected_residual():
    bandit = theory.MDP(np.ones((1, 2, 1)), [[0, 0]], [1], horizon=1)
    for size in (10, 1000):
        members = Finite([[[[-1 / k, -1]]] for k in range(1, size + 1)])
        assert transfer_coefficient(bandit, [1], [[1, 0]], members) == pytest.approx(size)


@for_random_sizes
def test_a_linear_mdp_has_bellman_rank_at_most_d(rng, *sizes):
    dimension = int(rng.integers(1, 5))
    mdp, linear = theory.linear_mdp(*sizes, dimension, seed=rng)
    assert theory.bellman_rank(mdp, linear.sample(10 * dimension, mdp.horizon, rng)) <= dimension
    assert theory.inherent_bellman_error(mdp, linear) == 0


@pytest.mark.parametrize("dimension", [2, 3, 5])
def test_the_rank_is_exactly_d_but_only_with_signs(dimension):
    mdp, linear = theory.linear_mdp(12, 4, 3, dimension)
    members = linear.sample(10 * dimension, 3)
    matrices = theory.bellman_error_matrices(mdp, members)
    assert theory.bellman_rank(mdp, members) == dimension
    assert np.linalg.matrix_rank(matrices, tol=1e-9).tolist() == [dimension] * 3
    assert np.linalg.matrix_rank(np.abs(matrices), tol=1e-9).max() > dimension
    assert theory.bellman_rank(mdp, Finite([mdp.optimal_q()] * 2)) == 0


def test_a_low_rank_mdp_has_low_v_type_rank_for_any_functions():
    mdp = theory.low_rank_mdp(12, 3, 3, rank=2)
    members = Finite(np.random.default_rng(0).normal(size=(40, *mdp.shape)))
    assert theory.bellman_rank(mdp, members, "V") == 2
    assert theory.bellman_rank(mdp, members, "Q") > 12


def test_the_diagonal_of_either_matrix_is_the_online_error():
    mdp = theory.random_mdp(4, 2, 3)
    members = Finite(np.random.default_rng(0).normal(size=(5, *mdp.shape)))
    predicted_values = members.members[:, 0].max(-1) @ mdp.start
    for kind in "QV":
        diagonal = np.einsum("hff->f", theory.bellman_error_matrices(mdp, members, kind))
        assert diagonal == pytest.approx(predicted_values - mdp.value(theory.greedy(members.members)))


def test_inherent_bellman_error_matches_worked_examples():
    lock, tables = theory.lock_mdp([0, 1]), np.zeros((3, 2, 2))
    tables[1:, 0] = np.eye(2)
    assert theory.inherent_bellman_error(lock, theory.Tabular()) == 0
    assert theory.inherent_bellman_error(lock, Finite.product(tables, 2)) == 0
    assert theory.inherent_bellman_error(lock, Finite.product(0.75 * tables, 2)) == 0.25
    # The best constant for values of 0 and 1 is ½.
    assert theory.inherent_bellman_error(lock, Linear(np.ones((2, 2, 1)))) == pytest.approx(0.5)
    # Here the backup of θ on the path is θ for one action only, and the error θ/2 has no bound.
    by_state = Linear(np.eye(2)[:, None].repeat(2, axis=1))
    assert theory.inherent_bellman_error(lock, by_state) == math.inf
    eights = Finite([[[[8, 8], [0, 0]]] * 2])
    assert theory.inherent_bellman_error(lock, by_state, over=eights) == pytest.approx(4)
    with pytest.raises(InputError, match="not Bellman complete"):
        transfer_coefficient(lock, [0, 0], np.full((2, 2), 0.25), by_state)


def test_a_class_can_be_complete_in_an_mdp_that_is_not_linear():
    """Each state of a small MDP is split into two states with the same features."""
    small, rng = theory.random_mdp(2, 2, 3), np.random.default_rng(0)
    split_probabilities = rng.dirichlet([1, 1], (3, 4, 2, 2)).reshape(3, 4, 2, 4)
    transitions = small.transitions.repeat(2, axis=1).repeat(2, axis=3) * split_probabilities
    mdp = theory.MDP(transitions, small.rewards.repeat(2, axis=1), small.start.repeat(2) / 2)
    merged = Linear(np.eye(4).reshape(2, 2, 4).repeat(2, axis=0))
    assert not merged.spans(mdp.transitions[0, ..., 0])
    assert theory.inherent_bellman_error(mdp, merged) == 0
    coefficient = transfer_coefficient(mdp, mdp.optimal_policy(), np.full((4, 2), 1 / 8), merged)
    assert coefficient == pytest.approx(
        transfer_coefficient(small, small.optimal_policy(), np.full((2, 2), 1 / 4))
    )


@for_random_sizes
def test_the_elliptical_potential_is_within_its_bound(rng, dimension, _, rounds):
    vectors = rng.normal(size=(rounds**3, dimension)) * rng.exponential(size=(rounds**3, 1))
    for ridge in (None, 1e-3, 1e3):
        total, bound = theory.elliptical_potential(vectors, ridge)
        assert 0 < total <= bound


def test_potential_and_regret_bound_match_worked_examples():
    total, bound = theory.elliptical_potential([[1, 0], [1, 0], [0, 1]])
    assert (total, bound) == pytest.approx((2 + math.sqrt(0.5), math.sqrt(12 * math.log(2.5))))
    assert theory.elliptical_potential([[1]], ridge=0.01).total > math.sqrt(2 * math.log(101))  # c = 2 fails.
    sizes = {"rank": 9, "horizon": 5, "v_max": 2, "log_size": 3, "delta": math.exp(-1)}
    assert theory.regret_bound(100, transfer=0.5, **sizes) == pytest.approx((1 + 3) * 2 * 5 * 10 * 2)
    assert theory.regret_bound(100, transfer=math.inf, **sizes) == math.inf
