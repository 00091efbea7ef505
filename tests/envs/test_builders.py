"""Time limits, build errors and wrappers, as `open_env_factory` handles them."""

import functools
import json

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, RecordEpisodeStatistics
from gymnasium.wrappers.utils import RunningMeanStd

import hybridrl
from hybridrl import InputError
from hybridrl.envs.factory import open_env_factory

CARTPOLE = "CartPole-v1"


def balance_pole(observation):
    return int(observation @ [0.1, 0.5, 10, 2] > 0)


@pytest.fixture
def register_env():
    def register(entry_point, **keywords):
        gymnasium.register("BuilderProbe-v0", entry_point, **keywords)
        return "BuilderProbe-v0"

    yield register
    gymnasium.registry.pop("BuilderProbe-v0")


def get_first_episode_length(env, env_args):
    dataset = hybridrl.collect(env, balance_pole, steps=600, env_args=env_args, episode_limit=550)
    episode_ids = dataset.transitions().episode_ids
    return int((episode_ids == episode_ids[0]).sum())


@pytest.mark.parametrize(("limit", "expected"), [(-1, 550), (None, 550), (np.int64(7), 7)])
@pytest.mark.parametrize("has_vector_entry_point", [True, False])
def test_max_episode_steps_sets_or_removes_the_limit(register_env, has_vector_entry_point, limit, expected):
    spec = gymnasium.spec(CARTPOLE)
    vector_entry_point = spec.vector_entry_point if has_vector_entry_point else None
    env_id = register_env(spec.entry_point, vector_entry_point=vector_entry_point, max_episode_steps=500)
    with open_env_factory(env_id, {"max_episode_steps": limit}) as env_factory:
        assert env_factory.steps_in_parallel == has_vector_entry_point
        assert env_factory.time_limit == (7 if expected == 7 else None)
    assert get_first_episode_length(env_id, {"max_episode_steps": limit}) == expected


def test_a_vector_entry_point_does_not_apply_its_default_limit(register_env):
    spec = gymnasium.spec(CARTPOLE)
    env_id = register_env(spec.entry_point, vector_entry_point=spec.vector_entry_point)
    assert get_first_episode_length(env_id, {}) == 550


@pytest.mark.parametrize("limit", [0, -2, 1.5, "10", True])
def test_an_invalid_limit_is_rejected(limit):
    with pytest.raises(InputError, match=f"max_episode_steps must be a positive integer.*{limit!r}"):
        open_env_factory(CARTPOLE, {"max_episode_steps": limit})


def fail_assertion():
    raise AssertionError


def fail_in_library():
    json.loads("{")


def fail_with_type_error():
    len(3)


@pytest.mark.parametrize("is_registered", [False, True])
@pytest.mark.parametrize("factory", [fail_assertion, fail_in_library, fail_with_type_error])
def test_a_build_error_names_the_line_of_the_users_code(register_env, factory, is_registered):
    env_id = register_env(factory)
    with pytest.raises(InputError, match=r"Cannot build the environment: \w+Error") as raised:
        open_env_factory(env_id if is_registered else factory)
    assert str(raised.value).endswith(f"({__file__}, line {factory.__code__.co_firstlineno + 1})")


@pytest.mark.parametrize("source", ["env_args", "partial", "registration"])
def test_a_build_error_does_not_quote_a_credential(register_env, source):
    def connect(api_key):
        raise PermissionError(f"{api_key} was rejected")

    arguments = {"api_key": f"fake-{source}"}
    env_id = register_env(connect, kwargs=arguments)
    env = {"env_args": connect, "partial": functools.partial(connect, **arguments), "registration": env_id}
    with pytest.raises(InputError, match="PermissionError: <redacted> was rejected"):
        open_env_factory(env[source], arguments if source == "env_args" else None)


class CustomNormalizer(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.statistics = {"observation": RunningMeanStd()}


class WelfordNormalizer(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.count, self.obs_mean, self.obs_m2 = 0, 0.0, 0.0


class FixedNormalizer(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.mean, self.std = 0.0, 1.0


@pytest.mark.parametrize(
    "wrapper", [NormalizeObservation, NormalizeReward, CustomNormalizer, WelfordNormalizer]
)
def test_a_wrapper_with_running_statistics_is_rejected_unless_frozen(wrapper):
    def make_env(is_frozen):
        env = wrapper(gymnasium.make(CARTPOLE))
        if is_frozen:
            env.update_running_mean = False
        return RecordEpisodeStatistics(env)

    with pytest.raises(InputError, match=f"wrapped in {wrapper.__name__},.*update_running_mean = False"):
        open_env_factory(make_env, {"is_frozen": False})
    with open_env_factory(make_env, {"is_frozen": True}) as env_factory:
        assert env_factory.time_limit == 500


def test_a_wrapper_with_fixed_statistics_is_accepted():
    with open_env_factory(lambda: FixedNormalizer(gymnasium.make(CARTPOLE))) as env_factory:
        assert env_factory.time_limit == 500
