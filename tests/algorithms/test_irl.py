"""Inverse RL: the exact method on a grid, the sampled losses, and independence from true rewards."""

import gymnasium as gym
import numpy as np
import probes
import pytest

import hybridrl
from hybridrl.algorithms.irl import SoftQConfig, SoftQLearning, compute_reward_loss, compute_soft_values
from hybridrl.algorithms.irl_exact import (
    Dynamics,
    apply_soft_backup,
    compute_likelihood_loss,
    fit_reward,
    occupancy,
    solve_soft_bellman,
)
from hybridrl.algorithms.minibatch import Minibatch, Normalizers
from hybridrl.data.buffers.n_step_batches import NStepBatch
from hybridrl.nets.features import Features
from hybridrl.nets.reward import LearnedReward
from hybridrl.nets.value_normalizer import ValueNormalizer
from hybridrl.runs.storage.saved_reward import load_reward

QUICK = {"test_episodes": 10, "check_episodes": 4}
# One state: stay or end. With these rewards, e^V = ½ e^(V/2) + 3, so V = log 4.
STAY_OR_END = Dynamics(np.array([[1.0], [0.0]]), np.ones((1, 2), bool), 0.5)
REWARDS = np.log([[0.5, 3.0]])


def make_lake():
    return gym.make("FrozenLake-v1", success_rate=0.8)


def build_lake_model():
    """The slippery 4 x 4 grid's dynamics, its start, and a soft-optimal expert's solution."""
    transitions, rewards = np.zeros((16, 4, 16)), np.full((16, 4), -2.0)
    for state, actions in make_lake().unwrapped.P.items():
        for action, outcomes in actions.items():
            for probability, following, reward, ends in outcomes:
                transitions[state, action, following] += probability * (not ends)
                rewards[state, action] += probability * (10 * reward - 15 * (ends and not reward))
    dynamics = Dynamics(transitions.reshape(64, 16), np.ones((16, 4), bool), 0.95)
    return dynamics, np.eye(16)[0], solve_soft_bellman(dynamics, rewards)


def compute_distance(first, second):
    """Total variation, between occupancies scaled to sum to 1."""
    return np.abs(first / first.sum() - second / second.sum()).sum() / 2


def test_soft_values_and_occupancy_match_their_closed_forms():
    solution = solve_soft_bellman(STAY_OR_END, REWARDS)
    assert solution.values == pytest.approx([np.log(4)])
    assert solution.policy(STAY_OR_END)[0] == pytest.approx([1 / 4, 3 / 4])
    assert occupancy(STAY_OR_END, solution.policy(STAY_OR_END), np.ones(1))[0] == pytest.approx(
        [2 / 7, 6 / 7]
    )
    only_staying = STAY_OR_END._replace(allowed=np.array([[True, False]]))
    assert solve_soft_bellman(only_staying, REWARDS).values == pytest.approx([2 * np.log(0.5)])


def test_the_likelihood_and_its_gradient_match_their_closed_forms():
    visits = np.array([[2 / 3, 2 / 3]])  # The occupancy of choosing at random.
    loss, gradient = compute_likelihood_loss(STAY_OR_END, solve_soft_bellman(STAY_OR_END, REWARDS), visits)
    assert loss == pytest.approx(2 / 3 * np.log(16 / 3))
    assert gradient[0] == pytest.approx([2 / 7 - 2 / 3, 6 / 7 - 2 / 3])


def test_the_gradient_holds_for_visits_that_are_no_occupancy():
    dynamics, _, expert = build_lake_model()
    visits, direction = np.random.default_rng(0).random((2, 16, 4))
    ahead, behind = (
        compute_likelihood_loss(
            dynamics, solve_soft_bellman(dynamics, expert.rewards + step * direction), visits
        )[0]
        for step in (1e-4, -1e-4)
    )
    slope = (compute_likelihood_loss(dynamics, expert, visits)[1] * direction).sum()
    assert (ahead - behind) / 2e-4 == pytest.approx(slope, rel=1e-3)


def test_newton_reaches_the_limit_of_soft_value_iteration():
    dynamics, _, expert = build_lake_model()
    values = np.zeros(16)
    for _ in range(500):
        values = apply_soft_backup(dynamics, expert.rewards, values).values
    assert expert.values == pytest.approx(values)


@pytest.mark.slow
def test_the_experts_occupancy_is_recovered_from_a_known_table():
    dynamics, start, expert = build_lake_model()
    visits = occupancy(dynamics, expert.policy(dynamics), start)
    learned = fit_reward(dynamics, visits, prior=1e-7, iterations=500)
    assert compute_distance(occupancy(dynamics, learned.policy(dynamics), start), visits) < 1e-3
    assert compute_distance(occupancy(dynamics, np.full((16, 4), 0.25), start), visits) > 0.4


@pytest.mark.slow
def test_the_experts_occupancy_is_recovered_from_a_dataset(tmp_path):
    dynamics, start, expert = build_lake_model()
    rng, policy = np.random.default_rng(0), expert.policy(dynamics)
    dataset = hybridrl.collect(make_lake, lambda state: rng.choice(4, p=policy[state]), steps=4000)
    hybridrl.train(
        make_lake, dataset, algo="irl", steps=4000, out=tmp_path, settings=QUICK | {"discount": 0.95}
    )
    states, actions = np.divmod(np.arange(64), 4)
    rewards = load_reward(tmp_path)({"": states}, actions, np.zeros(64, bool)).reshape(16, 4)
    learned = solve_soft_bellman(dynamics, rewards).policy(
        dynamics
    )  # Under the true dynamics, not the counted ones.
    assert compute_distance(occupancy(dynamics, learned, start), occupancy(dynamics, policy, start)) < 0.06


@pytest.mark.slow
def test_the_reward_loss_matches_its_closed_form():
    rewards, from_log = np.log(np.float32([3, 1, 3])), np.array([True, False, False])
    logistic, squares = np.log(4 / 3) + (np.log(2) + np.log(4)) / 2, 1.5 * np.log(3) ** 2
    log_probabilities = np.float32([-0.5, -7, -7])  # Only the expert's counts.
    assert compute_reward_loss(rewards, log_probabilities, from_log, 0.1) == pytest.approx(
        logistic + 0.1 * squares + 0.5
    )


def test_a_reward_weighs_terminations_and_adds_the_floored_log_probability():
    def constant(*outputs):
        return {"weight": np.zeros((2, 2), np.float32), "bias": np.float32(outputs)}

    spaces = hybridrl.collect(probes.delayed_reward, steps=4).spaces
    weights = {"head": constant(0.5, -1), "expert_head": constant(0, -50)}
    reward = LearnedReward(spaces, Features({}, {}), weights, termination_weight=20, likelihood_weight=3)
    rewards = reward({"": np.zeros(3, int)}, np.array([0, 1, 0]), np.array([False, False, True]))
    assert rewards == pytest.approx([0.5, 0.5 - 3 * 4, -20])


@pytest.mark.slow
def test_soft_values_average_over_the_allowed_actions():
    values, masks = 2 * np.log(np.float32([[1, 3, 8]] * 2)), np.array([[1, 1, 0], [0, 0, 0]], bool)
    assert np.asarray(compute_soft_values(values, masks, 2)) == pytest.approx(2 * np.log([2, 4]))


@pytest.mark.slow
def test_the_soft_q_error_matches_its_closed_form():
    spaces = hybridrl.collect(probes.delayed_reward, steps=4).spaces
    rule = SoftQLearning(spaces, SoftQConfig(discount=0.5, temperature=1, action_gap=0.25))

    def network(first, second):  # Its Q-values are the logarithms of these, in every state.
        bias = np.log(np.float32([np.sqrt(first * second), first, second]))
        return {"head": {"weight": np.zeros((2, 3), np.float32), "bias": bias}}

    ends = np.array([[False], [True]])
    windows = NStepBatch(
        {"": np.zeros((2, 2), int)}, None, np.array([[0], [1]]), np.ones((2, 1)), ends, ends & False
    )
    batch, scales = (
        Minibatch(windows, np.ones(2), None, None, None),
        Normalizers(Features({}, {}), ValueNormalizer(0, 1)),
    )
    loss, errors = rule.loss(network(1, 3), network(2, 6), batch, scales)
    expected = np.array([0 - (1 + np.log(4) / 2 + np.log(1 / 2) / 4), np.log(3) - (1 + np.log(3 / 2) / 4)])
    assert [loss, *errors] == pytest.approx([(expected**2).mean(), *expected], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("exact", "is_continuous"), [(True, False), (False, False), (False, True)])
def test_no_true_reward_is_read(exact, is_continuous, tmp_path):
    for scale in (0, -1000):  # Of the rewards in the log and in the environment.

        def env(scale=scale):
            return (
                probes.ContinuousActionWrapper(probes.delayed_reward(scale))
                if is_continuous
                else probes.delayed_reward(scale)
            )

        dataset = hybridrl.collect(env, lambda state: np.float32([75]) if is_continuous else 1, steps=100)
        hybridrl.train(
            env, dataset, algo="irl", steps=300, out=tmp_path / str(scale), settings=QUICK | {"exact": exact}
        )
    first, second = (file.read_bytes() for file in tmp_path.glob("*/reward.safetensors"))
    assert first == second


@pytest.mark.slow
@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("ends", [True, False])
def test_an_expert_is_followed_whether_it_ends_or_survives(exact, ends):
    def env():  # Action 0 stays and action 1 ends. A return is the episode's length.
        return gym.wrappers.TimeLimit(probes.Scripted([[(1, 0), (1, None)], [(1, 0), (1, None)]]), 10)

    dataset = hybridrl.collect(env, lambda state: int(ends), steps=100)
    run = hybridrl.train(env, dataset, algo="irl", steps=500, settings=QUICK | {"exact": exact})
    assert run.metrics[-1]["return_mean"] == (1 if ends else 10)


@pytest.mark.slow
def test_the_exact_method_rejects_other_observations():
    with pytest.raises(hybridrl.InputError, match="Discrete observations"):
        hybridrl.train("CartPole-v1", algo="irl", settings={"exact": True})
