import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import probes
import pytest
import scipy.stats
from algorithms.value_support import create_sources
from gymnasium import spaces

import hybridrl
from hybridrl.algorithms.learner import TaskSpec
from hybridrl.algorithms.minibatch import Minibatch, Normalizers
from hybridrl.algorithms.rlpd import (
    ActorCritic,
    Rlpd,
    RlpdConfig,
    compute_cloning_loss,
    compute_normalized_q_loss,
)
from hybridrl.core.settings import build_config
from hybridrl.data.buffers.n_step_batches import NStepBatch
from hybridrl.envs.gym_spaces import describe_spaces
from hybridrl.nets.actions import infer_action_bounds, scale_actions, unscale_actions
from hybridrl.nets.actor_critic import squash_gaussian
from hybridrl.nets.features import Features
from hybridrl.nets.value_normalizer import ValueNormalizer

ONE_STATE = spaces.Discrete(1)


class FixedTarget(gym.Env):
    """One step, which costs the distance from a fixed action."""

    observation_space = ONE_STATE

    def __init__(self, action_space, best):
        self.action_space, self.best = action_space, np.array(best)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        assert action in self.action_space
        return 0, -float(np.abs(action - self.best).sum()), True, False, {}


def test_the_squashed_density_is_the_change_of_variables():
    action, log_density = squash_gaussian(np.array([[0.3]]), np.log([[0.5]]), np.array([[1.0]]))
    assert action.item() == pytest.approx(np.tanh(0.8))
    assert np.exp(log_density.item()) == pytest.approx(
        scipy.stats.norm.pdf(0.8, 0.3, 0.5) / (1 - np.tanh(0.8) ** 2)
    )
    assert np.isfinite(squash_gaussian(np.float32([[500]]), np.float32([[0]]), np.float32([[0]]))[1]).all()


@pytest.mark.slow
def test_the_actor_follows_a_q_gradient_of_unit_norm():
    gradient = jax.grad(compute_normalized_q_loss)(jnp.zeros((1, 2)), jnp.array([[300.0, -400.0]]))
    assert np.asarray(gradient) == pytest.approx(np.array([[-0.6, 0.8]]))


@pytest.mark.slow
def test_cloning_favors_the_better_action():
    loss = compute_cloning_loss(jnp.zeros((2, 1)), jnp.array([[1.0], [0.5]]), jnp.array([7.0, 3.0]))
    assert float(loss) == pytest.approx((np.e * 1 + 0.25 / np.e) / (np.e + 1 / np.e))


@pytest.mark.slow
def test_the_temperature_rises_while_entropy_is_below_its_target():
    rule = ActorCritic(describe_spaces(ONE_STATE, spaces.Box(-1, 1, (2,))), RlpdConfig(target_entropy=-0.5))
    params = {"temperature": {"log": jnp.log(0.5)}}
    gradients, entropy_gradient = jax.grad(rule.compute_temperature_loss, (0, 1))(params, -3.0)
    assert (float(gradients["temperature"]["log"]), float(entropy_gradient)) == (-2, 0)


@pytest.fixture(scope="module")
def constant_reward_dataset():
    return hybridrl.collect(
        lambda: probes.ContinuousActionWrapper(probes.Scripted([[(7, None)] * 2] * 2)), steps=100
    )


def train_offline(dataset, **settings):
    problem = TaskSpec(dataset.spaces, None, None)
    learner = Rlpd(problem, build_config(RlpdConfig, Rlpd.defaults(problem) | settings))
    sources, rng = create_sources(dataset), np.random.default_rng(0)
    initial = learner.init(sources, rng)
    return learner, initial, learner.update(initial, sources, rng)


@pytest.mark.slow
def test_the_loss_reports_its_terms(constant_reward_dataset):
    settings = {"offline_updates": 32, "learning_rate": 1e-9, "cloning": 0, "temperature": 0.3}
    learner, _, state = train_offline(constant_reward_dataset, **settings)
    metrics, (offset, scale) = learner.metrics(state), state.normalizers.value
    # The untrained critics output about 0, and the untrained actor has a mean of 0 and this log std.
    log_std = -5 + 3 * (1 + np.tanh(0.5))
    raw = np.exp(log_std) * scipy.stats.norm.ppf(np.linspace(0.0005, 0.9995, 1000))
    entropy = scipy.stats.norm.entropy(0, np.exp(log_std)) + np.log(1 - np.tanh(raw) ** 2).mean()
    expected = {
        "critic_loss": ((7 - offset) / scale) ** 2,
        "actor_loss": -0.3 * entropy,
        "entropy": entropy,
        "temperature": 0.3,
        "q_mean": offset,
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=0.08)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "actor_step"),
    [({}, 5e-3), ({"actor_learning_rate": 0.002}, 1e-3), ({"action_noise": 0.5}, 1.25e-3)],
)
def test_the_actor_can_have_its_own_learning_rate(settings, actor_step):
    config = RlpdConfig(learning_rate=0.01, weight_decay=0, **settings)
    optimizer = ActorCritic(describe_spaces(ONE_STATE, spaces.Box(-1, 1)), config).create_optimizer(0.005)
    params = {name: {"bias": np.ones(1, np.float32)} for name in ("actor0", "actor_head", "critic0", "head")}
    steps, _ = optimizer.update(params, optimizer.init(params), params)  # Adam's first step is its rate.
    assert [-step["bias"].item() for step in steps.values()] == pytest.approx(
        [actor_step, actor_step, 5e-3, 5e-3], rel=1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("from_log", "updates", "recency", "expected"),
    [(1, 0, 0, 3), (0, 10**6, 0.5, 3), (1, 10**6, 1, 4), (0, 0, 0, 4)],
)
def test_the_target_is_the_minimum_of_the_subset_and_stale_sequences_take_one_step(
    from_log, updates, recency, expected
):
    env_spaces, rng = describe_spaces(ONE_STATE, spaces.Box(-1, 1)), np.random.default_rng(0)
    rule = ActorCritic(env_spaces, RlpdConfig(critics=3, discount=0.5))
    weights = rule.init(rng)
    weights["head"] = {
        "weight": 0 * weights["head"]["weight"],
        "bias": np.array([-100.0, 6, 9]).reshape(3, 1, 1),
    }
    extras = jax.tree.map(lambda array: array[0], rule.extras((1, 1), updates, rng))
    flags = np.array([[[False, False]], [[True, False]]])
    windows = NStepBatch(
        {"": np.zeros((1, 3), int)}, None, np.zeros((1, 2, 1)), np.array([[1.0, 1.0]]), *flags
    )
    batch = Minibatch(
        windows, 1, np.array([from_log]), recency, extras._replace(target_critic_indices=np.array([2, 1]))
    )
    scales = Normalizers(Features({}, {}), ValueNormalizer(0.0, 1.0))
    assert (
        rule.compute_targets(weights, weights, batch, scales).item() == expected
    )  # 1 + ½ + 6/4, or 1 + 6/2.


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(np.float32([0, -3, 2]), np.float32([100, -1, 2])),
        spaces.Box(-5, 5, (2, 2), np.int64),
        spaces.MultiDiscrete([3, 7], start=[-1, 2]),
        spaces.MultiBinary(3),
    ],
)
def test_actions_survive_scaling_even_on_their_bounds(space):
    space.seed(0)
    (part,) = describe_spaces(ONE_STATE, space).action.leaves
    bounds = np.reshape([part.low, part.high], (2, *part.shape))
    actions = np.array([*bounds, *(space.sample() for _ in range(20))], part.dtype)
    scaled = scale_actions(part, actions, np.random.default_rng(0).uniform(-0.49, 0.49, (22, part.size)))
    assert np.abs(scaled).max() <= 1
    assert unscale_actions(part, scaled) == pytest.approx(actions, abs=1e-4)


def test_missing_bounds_come_from_the_dataset_or_are_rejected():
    env_spaces = describe_spaces(ONE_STATE, spaces.Box(np.float32([0, -np.inf]), np.float32([np.inf, 1])))
    (part,) = infer_action_bounds(env_spaces, np.array([[2.0, -4], [6, 0]])).action.leaves
    assert (part.low, part.high) == ((0, -6), (8, 1))
    with pytest.raises(hybridrl.InputError, match="no bounds"):
        hybridrl.train(lambda: FixedTarget(spaces.Box(-np.inf, np.inf), [0]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space", "best", "algo"),
    [
        (spaces.Box(0, 100, (2,)), [70, 100], "rlpd"),
        (spaces.MultiDiscrete([3, 4], start=[-1, 2]), [0, 5], "deep-hyq"),
        (spaces.MultiBinary([2, 2]), [[1, 0], [0, 1]], "deep-hyq"),
        (spaces.MultiBinary(12), [1, 0, 0] * 4, "rlpd"),
    ],
)
def test_every_kind_of_action_trains_by_default(space, best, algo, tmp_path):
    def env():
        return FixedTarget(space, best)

    run = hybridrl.train(env, hybridrl.collect(env, steps=500), steps=500, out=tmp_path)
    action = hybridrl.load_policy(tmp_path).act(0)
    assert (run.summary["algo"], action in space) == (algo, True)
    assert action == pytest.approx(np.array(best), abs=8 if isinstance(space, spaces.Box) else 0)


@pytest.mark.slow
def test_sac_is_rlpd_without_the_dataset():
    dataset = hybridrl.collect("Pendulum-v1", steps=200)
    settings = {"steps": 300, "test_episodes": 2, "check_episodes": 2}
    sac = hybridrl.train("Pendulum-v1", dataset, algo="sac", settings=settings)
    online = hybridrl.train("Pendulum-v1", settings=settings)
    assert sac.summary["return_ci"] == online.summary["return_ci"]


@pytest.mark.slow
def test_the_papers_preset_makes_twenty_updates_a_step_after_its_random_steps():
    settings = {"preset": "paper", "hidden": [8], "batch_size": 20, "check_episodes": 1, "test_episodes": 1}
    run = hybridrl.train(
        "Pendulum-v1",
        hybridrl.collect("Pendulum-v1", steps=50),
        steps=56,
        settings=settings | {"random_steps": 40},
    )
    assert run.metrics[-1]["updates"] == 320
    assert run.metrics[-1]["temperature"] == pytest.approx(1, abs=0.15)
    with pytest.raises(hybridrl.InputError, match="It has: paper"):
        hybridrl.train("Pendulum-v1", settings={"preset": "papre"})


@pytest.mark.slow
def test_the_public_pendulum_dataset_trains_to_its_target(public_datasets):
    summary = hybridrl.train(
        "Pendulum-v1", public_datasets / "d3rlpy/pendulum_v1.1.0.h5", target_return=-200
    ).summary
    assert summary["reached_target"]
    assert summary["return_ci"][1] >= -200


@pytest.mark.slow
@pytest.mark.parametrize(
    ("time_limit", "rewards", "expected"),
    [
        (50, [1, 2, 4], 1),
        (100, [1, 2, 4], 2),
        (200, [1, 2, 4], 3),
        (None, [1, 2, 4], 3),
        (50, [1, 1, 4], 2.5),
    ],
)
def test_short_episodes_shorten_only_the_sequences_of_dense_rewards(time_limit, rewards, expected):
    env_spaces, rng = describe_spaces(ONE_STATE, spaces.Box(-1, 1)), np.random.default_rng(0)
    settings = Rlpd.defaults(TaskSpec(env_spaces, None, time_limit)) | {"discount": 0.5}
    rule = ActorCritic(env_spaces, build_config(RlpdConfig, settings))
    weights = rule.init(rng)
    weights["head"]["weight"] *= 0
    extras = jax.tree.map(lambda array: array[0], rule.extras((1, 1), 0, rng))
    flags = np.array([[[False, False, False]], [[True, True, False]]])
    windows = NStepBatch(
        {"": np.zeros((1, 4), int)}, None, np.zeros((1, 3, 1)), np.float32([rewards]), *flags
    )
    batch, scales = (
        Minibatch(windows, 1, np.array([1]), 0, extras),
        Normalizers(Features({}, {}), ValueNormalizer(0.0, 1.0)),
    )
    assert rule.compute_targets(weights, weights, batch, scales).item() == expected
