import contextlib
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import probes
import pytest
from gymnasium.envs.classic_control.cartpole import CartPoleEnv, CartPoleVectorEnv
from gymnasium.wrappers import TransformReward

import hybridrl
from hybridrl import InputError, RunError
from hybridrl.acting.collectors import generate_transitions
from hybridrl.acting.policies import UniformPolicy
from hybridrl.core.transitions import Transitions
from hybridrl.envs.factory import open_env_factory
from hybridrl.envs.runners.multi_env import SyncEnvRunner
from hybridrl.envs.runners.vector_env import VectorEnvRunner
from hybridrl.envs.workers.pool import ProcessWorker, WorkerPool


def roll_out(env, episodes, env_count=4, step_limit=np.inf, episode_limit=None, **args):
    env_factory, rng = open_env_factory(env, args), np.random.default_rng(0)
    runner = env_factory.create_runner(env_count, rng, episode_limit)
    runner.start(episodes)
    return runner, Transitions.concatenate(
        list(generate_transitions(runner, UniformPolicy(env_factory.spaces.action), rng, step_limit))
    )


CARTPOLES = [
    ("CartPole-v1", VectorEnvRunner),
    (lambda **args: gym.make("CartPole-v1", **args), SyncEnvRunner),
]


@pytest.mark.parametrize(("env", "runner_type"), CARTPOLES)
def test_only_transitions_within_an_episode_are_reported(env, runner_type):
    runner, rows = roll_out(env, episodes=25, max_episode_steps=15)
    assert type(runner) is runner_type
    before, after = rows.observations[""], rows.next_observations[""]
    assert after[:, 0] == pytest.approx(before[:, 0] + 0.02 * before[:, 1], abs=1e-6)
    assert (rows.rewards == 1).all()
    assert (rows.terminations == (np.abs(after[:, 2]) > np.radians(12))).all()
    assert (rows.truncations == ((rows.steps == 14) & ~rows.terminations)).all()
    assert (rows.terminations | rows.truncations).sum() == len(np.unique(rows.episode_ids)) == 25
    assert (
        runner.steps_taken == len(rows) if runner_type is SyncEnvRunner else runner.steps_taken >= len(rows)
    )


@pytest.mark.parametrize(("env", "runner_type"), CARTPOLES)
def test_a_rollout_stays_within_its_step_limit_and_reports_every_step(env, runner_type):
    runner, rows = roll_out(env, episodes=None, step_limit=1001)
    assert 1001 - 4 < len(rows) == runner.steps_taken <= 1001


@pytest.mark.parametrize("env", ["CartPole-v1", "CliffWalking-v1"])
def test_episodes_are_truncated_at_episode_limit(env):
    runner, rows = roll_out(env, episodes=10, episode_limit=5)
    assert (len(rows), rows.truncations.sum(), runner.episodes_cut) == (50, 10, 10)


def test_masks_are_aligned_with_their_observations():
    _, rows = roll_out("Taxi-v4", episodes=2)
    taxi = gym.make("Taxi-v4").unwrapped
    for states, masks in [
        (rows.observations, rows.action_masks),
        (rows.next_observations, rows.next_action_masks),
    ]:
        assert (masks == [taxi.action_mask(state) for state in states[""]]).all()
    assert rows.action_masks[np.arange(len(rows)), rows.actions].all()


@pytest.mark.parametrize(
    ("outcomes", "message"), [([[(np.nan, None)]], "reward that is NaN"), ([[()]], "raised ValueError")]
)
def test_a_failing_environment_is_named(outcomes, message):
    with pytest.raises(RunError, match=message):
        roll_out(lambda: probes.Scripted(outcomes), episodes=1)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("CartPol-v1", "CartPole"),
        ("no_such_module:make", "Cannot import 'no_such_module'"),
        (lambda: 3, "must be a gymnasium.Env"),
        (gym.Env, "must set its observation_space"),
        (
            lambda: TransformReward(gym.make("CartPole-v1"), lambda reward: [reward] * 2),
            "one number as its reward",
        ),
        (
            lambda: TransformReward(gym.make("CartPole-v1"), lambda reward: {"task": reward}),
            "one number as its reward",
        ),
        (lambda: probes.ObservationProbe(gym.spaces.Text(4), ["a", "b"]), "Text space is not supported"),
        (lambda: probes.ObservationProbe(gym.spaces.Box(0, 1, (2,)), [[0.0], [1.0]]), r"shape \(1,\)"),
    ],
)
def test_an_invalid_environment_is_rejected(env, message):
    with pytest.raises(InputError, match=message):
        roll_out(env, episodes=1)


class NanOnReset(CartPoleEnv):
    """Its second reset returns a NaN observation."""

    reset_count = 0

    def reset(self, **arguments):
        observation, info = super().reset(**arguments)
        self.reset_count += 1
        return observation * (np.nan if self.reset_count == 2 else 1), info


def test_nan_from_a_reset_is_reported_as_an_environment_error():
    with pytest.raises(RunError, match="observation that is NaN"):
        roll_out(NanOnReset, episodes=2, env_count=1)


@pytest.mark.parametrize(("attribute", "horizon"), [(7, 7), (0, None), (-1, None), (np.inf, None)])
def test_only_a_count_of_steps_is_a_horizon(attribute, horizon):
    assert open_env_factory(type("Pole", (CartPoleEnv,), {"horizon": attribute})).horizon == horizon


class IntermittentMask(gym.Wrapper):
    """It has a mask only while the pole leans left."""

    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))

    def step(self, action):
        observation, *outcome, _ = self.env.step(action)
        return observation, *outcome, {"action_mask": [1, 0]} if observation[2] < -0.05 else {}


def test_a_dataset_keeps_masks_that_only_some_steps_have():
    rows = hybridrl.collect(IntermittentMask, steps=200).transitions()
    is_restricted = rows.next_observations[:, 2] < -0.05
    assert 0 < is_restricted.mean() < 1
    assert (rows.next_action_masks == np.where(is_restricted[:, None], [1, 0], 1)).all()


def test_a_borrowed_env_factory_stays_open():
    closed = []
    with open_env_factory(
        type("Pole", (CartPoleEnv,), {"close": lambda env: closed.append(env)})
    ) as env_factory:
        hybridrl.collect(env_factory, steps=5)
        assert closed and env_factory.first not in closed
    assert env_factory.first in closed


def test_vector_envs_are_closed_and_one_that_cannot_be_built_is_skipped(monkeypatch):
    built = []
    monkeypatch.setattr(CartPoleVectorEnv, "close", gym.vector.VectorEnv.close)  # It sets `closed`.

    def make_vector_env(num_envs, sutton_barto_reward=False):
        if sutton_barto_reward:
            raise NotImplementedError
        built.append(CartPoleVectorEnv(num_envs))
        return built[-1]

    spec = gym.envs.registration.EnvSpec("Poles-v0", CartPoleEnv, vector_entry_point=make_vector_env)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    with open_env_factory(spec.id) as env_factory:
        runner = env_factory.create_runner(4, np.random.default_rng(0))
        runner.start(2)
        runner.start(3)
    assert [(vector_env.num_envs, vector_env.closed) for vector_env in built] == [
        (1, True),
        (2, True),
        (3, True),
    ]
    assert type(roll_out(spec.id, episodes=1, sutton_barto_reward=True)[0]) is SyncEnvRunner


@pytest.mark.slow
def test_workers_build_an_id_whose_class_is_in_the_script(monkeypatch):
    env_type = type("Pole", (CartPoleEnv,), {"__module__": "__main__"})
    monkeypatch.setattr(sys.modules["__main__"], "Pole", env_type, raising=False)
    monkeypatch.setitem(gym.registry, "Pole-v0", gym.envs.registration.EnvSpec("Pole-v0", "__main__:Pole"))
    monkeypatch.setattr(sys, "path", [*sys.path, Path("not-text")])
    env_factory = open_env_factory("Pole-v0")
    with contextlib.closing(WorkerPool(env_factory.portable_factory, 1, 300, ProcessWorker)) as pool:
        env_factory.use_workers(pool, 1)
        runner = env_factory.create_runner(2, np.random.default_rng(0))
        runner.start()
        assert runner.step(np.array([0, 1])).rewards.tolist() == [1, 1]


@pytest.mark.slow
def test_a_worker_accepts_actions_that_exceed_its_socket_buffer():
    class EchoEnv(gym.Env):
        observation_space = action_space = gym.spaces.Box(0, 99, (50_000,))

        def reset(self, *, seed=None, options=None):
            return self.observation_space.low, {}

        def step(self, action):
            return action, 0.0, False, False, {}

    env_factory, actions = (
        open_env_factory(EchoEnv),
        np.arange(20, dtype=np.float32)[:, None].repeat(50_000, 1),
    )
    with contextlib.closing(WorkerPool(env_factory.portable_factory, 1, 300, ProcessWorker)) as pool:
        env_factory.use_workers(pool, 1)
        runner = env_factory.create_runner(20, np.random.default_rng(0))
        runner.start()
        assert np.array_equal(runner.step(actions).next_observations[""], actions)
