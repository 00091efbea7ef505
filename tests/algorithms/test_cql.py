import gymnasium as gym
import jax
import numpy as np
import probes
import pytest
from algorithms.value_support import (
    IDENTITY,
    create_batch,
    create_constant_q_network,
    create_rule,
    make_extrapolation_probe,
)
from gymnasium import spaces

import hybridrl
from hybridrl.algorithms.cql import (
    ActionDraws,
    ConservativeActorCritic,
    ConservativeQLearning,
    ContinuousCqlConfig,
    CqlConfig,
)
from hybridrl.algorithms.rlpd import Extras

SHORT = {"offline_updates": 32, "check_episodes": 2, "test_episodes": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("from_log", "masks", "total"),
    [
        (True, None, 1 + 2 + 4),
        (True, [1, 1, 0], 1 + 2),
        (True, [1, 0, 0], 1 + 2),  # The recorded action was possible, whatever its mask says.
        (True, [0, 0, 0], 1 + 2 + 4),
        (False, None, 2),
    ],
)
def test_the_discrete_loss(from_log, masks, total):
    config = CqlConfig(penalty=3, penalty_temperature=0.5, action_gap=0)
    rule = create_rule(ConservativeQLearning, config, spaces.Discrete(3))
    weights = create_constant_q_network(np.log([1, 2, 4]) / 2)  # So exp(Q / T) is 1, 2 and 4.
    batch = create_batch(actions=[1], rewards=[1.0], ends=True, masks=masks, from_log=from_log, extras=0)
    loss, _ = rule.loss(weights, weights, batch, IDENTITY)
    value = np.log(2) / 2
    assert float(loss) == pytest.approx((value - 1) ** 2 + 3 * (np.log(total) / 2 - value), abs=1e-5)


@pytest.mark.slow
def test_on_average_the_continuous_penalty_weighs_each_sample_by_its_term_in_the_integral():
    rows = 2000
    config = ContinuousCqlConfig(penalty=3, penalty_temperature=0.5)
    rule = create_rule(ConservativeActorCritic, config, spaces.Box(-1, 1))
    # No hidden layers: the critics are a and −2a, and the actor is tanh of a standard normal.
    critics = {"weight": np.float32([[[0], [1]], [[0], [-2]]]), "bias": np.zeros((2, 1, 1))}
    actor = {"weight": np.zeros((1, 2)), "bias": np.array([0, np.arctanh(2 / 3) - 0.5])}
    selection = (np.arange(rows) + 0.5) / rows
    draws = ActionDraws(
        uniform=np.full((1, rows, 1), 0.5), normal=np.zeros((1, rows, 1)), selection=selection
    )
    extras = Extras(*[None] * 8, subclass_extras=draws)
    recorded_values = np.array([[0.1], [0.3]])
    penalties = jax.jit(rule.compute_offline_penalty)(
        {"head": critics, "actor_head": actor}, np.zeros((rows, 1)), recorded_values, extras
    )
    # The uniform sample has the density ½ and the values ½ and −1. The actor's has 1/√2π, and the value 0.
    values = np.array([0.5, -1])
    terms = 2 * np.exp(values / 0.5)
    expected = values * terms / (terms + np.sqrt(2 * np.pi))
    assert float(penalties.mean()) == pytest.approx(3 * (expected.mean() - 0.2), abs=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "base"),
    [(probes.cliff, "deep-hyq"), (lambda: probes.ContinuousActionWrapper(probes.cliff()), "rlpd")],
)
def test_with_no_penalty_it_is_its_base(env, base):
    dataset = hybridrl.collect(env, steps=300)
    base = hybridrl.train(env, dataset, algo=base, steps=0, settings=SHORT)
    cql = hybridrl.train(env, dataset, algo="cql", steps=1000, settings=SHORT | {"penalty": 0})
    np.testing.assert_equal(cql.policy.model.export(), base.policy.model.export())
    assert cql.summary["online_steps"] == 0


@pytest.mark.slow
def test_the_penalty_keeps_to_the_offline_action():
    dataset = hybridrl.collect(make_extrapolation_probe, lambda observation: 0, steps=300)
    returns = [
        hybridrl.train(make_extrapolation_probe, dataset, algo="cql", settings=SHORT | extra).summary[
            "return_mean"
        ]
        for extra in ({}, {"penalty": 0})
    ]
    assert returns == [-1, -9]


class RewardCliff(gym.Env):
    """One step, which pays the action up to 0 and loses beyond it."""

    observation_space, action_space = spaces.Discrete(1), spaces.Box(-1, 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, 1 + float(action[0]) if action[0] <= 0 else -1.0, True, False, {}


@pytest.mark.slow
@pytest.mark.parametrize(("penalty", "expected"), [({}, 0.85), ({"penalty": 0}, -1)])
def test_the_penalty_stops_the_actor_where_the_datasets_gradient_ends(penalty, expected):
    rng = np.random.default_rng(0)
    dataset = hybridrl.collect(RewardCliff, lambda observation: rng.uniform(-0.6, 0, 1), steps=300)
    run = hybridrl.train(RewardCliff, dataset, algo="cql", settings=SHORT | penalty)
    assert run.metrics[-1]["return_mean"] == pytest.approx(expected, abs=0.15)
