import sys

import gymnasium as gym
import numpy as np
import pytest
from ale_py import AtariVectorEnv

import hybridrl
from hybridrl.core.errors import InputError
from hybridrl.envs.atari import make_game
from hybridrl.envs.factory import open_env_factory

MONTEZUMA = "ALE/MontezumaRevenge-v5"
PROTOCOL = {
    "repeat_action_probability": 0.25,
    "full_action_space": True,
    "use_fire_reset": False,
    "noop_max": 0,
    "max_num_frames_per_episode": 18_000,
    "reward_clipping": False,
}


@pytest.mark.slow
def test_the_runner_gives_the_frames_of_ale_pys_vector_environment():
    frame_limit = {"max_num_frames_per_episode": 200}
    vector = AtariVectorEnv("montezuma_revenge", 2, **PROTOCOL | frame_limit)
    frames, _ = vector.reset(seed=np.random.default_rng(0).integers(2**31, size=2))
    with open_env_factory(MONTEZUMA, frame_limit) as env_factory:
        runner = env_factory.create_runner(2, np.random.default_rng(0))
        runner.start()
        for step, actions in enumerate(np.random.default_rng(1).integers(18, size=(70, 2)), 1):
            rows = runner.step(actions)
            assert np.array_equal(*rows.observations.values(), frames)
            frames = vector.step(actions)[0]
            assert np.array_equal(*rows.next_observations.values(), frames)
            assert rows.truncations.tolist() == [step == 50] * 2
            if step == 50:
                frames = vector.step(actions)[0]  # Its reset takes a step, and the runner's does not.
    assert (frames.shape, frames.dtype, runner.episodes_cut) == ((2, 4, 84, 84), np.uint8, 0)


@pytest.mark.slow
def test_a_game_executes_the_action_that_its_wrapper_gives_it():
    def step_repeatedly(env, action):
        with open_env_factory(env) as env_factory:
            runner = env_factory.create_runner(1, np.random.default_rng(0))
            runner.start()
            return env_factory.steps_in_parallel, [runner.step(np.array([action])) for _ in range(8)][-1]

    is_threaded, plain = step_repeatedly(lambda: make_game(MONTEZUMA), 3)
    _, wrapped = step_repeatedly(
        lambda: gym.wrappers.TransformAction(make_game(MONTEZUMA), lambda _: 3, None), 0
    )
    assert is_threaded
    assert np.array_equal(plain.next_observations[""], wrapped.next_observations[""])


@pytest.mark.slow
def test_a_single_game_has_raw_scores_and_renders_what_it_observes():
    vector = AtariVectorEnv("ms_pacman", 1, **PROTOCOL)
    with make_game("ALE/MsPacman-v5", {"render_mode": "rgb_array"}) as game:
        assert (game.action_space.n, game.spec.max_episode_steps) == (18, 4500)
        assert np.array_equal(game.reset(seed=3)[0], vector.reset(seed=3)[0][0])
        colour = AtariVectorEnv("ms_pacman", 1, **PROTOCOL, grayscale=False, img_height=210, img_width=160)
        colour.reset(seed=3)
        rewards = set()
        for action in np.random.default_rng(0).integers(18, size=(120, 1)):
            frames, reward, _, _, info = game.step(action[0])
            assert np.array_equal(frames, vector.step(action)[0][0])
            assert np.array_equal(game.render(), colour.step(action)[0][0, -1])
            rewards.add(reward)
        assert (rewards, info) == ({0, 10}, {"lives": 3})
        with pytest.raises(InputError, match="not one of"):
            game.step(18)


@pytest.mark.slow
def test_finished_games_are_not_stepped():
    with open_env_factory(MONTEZUMA) as env_factory:
        runner = env_factory.create_evaluation_runner(np.random.default_rng(0), 400)
        runner.start(2)
        rows = 0
        while runner.active_count:  # The first instance loses all its lives, and the second waits.
            rows += len(runner.step(np.array([3, 0][-runner.active_count :])).rewards)
    assert 400 < rows == runner.steps_taken < 800


@pytest.mark.parametrize(
    ("env", "args", "shape"),
    [("ALE/Pong-v5", {"img_height": 42}, (4, 42, 84)), ("ale_py:ALE/Pong-v5", {}, (210, 160, 3))],
)
@pytest.mark.slow
def test_a_dataset_identifies_its_environment(tmp_path, env, args, shape):
    hybridrl.collect(env, "random", steps=20, env_args=args, out=tmp_path / "dataset.npz")
    dataset = hybridrl.load_dataset(tmp_path / "dataset.npz")
    with open_env_factory(dataset.env_id, dataset.env_args) as env_factory:
        assert env_factory.observation_space.shape == shape
        assert env_factory.spaces == dataset.spaces


@pytest.mark.parametrize(
    ("env", "args", "message"),
    [
        (MONTEZUMA, {"frame_skip": 2}, "Did you mean 'frameskip'"),
        (MONTEZUMA, {"repeat_action_probability": 2}, "repeat_action_probability=2"),
        (MONTEZUMA, {"stack_num": 0}, "stack_num=0"),
        ("ALE/Montezuma-v5", {}, "MontezumaRevenge"),
    ],
)
def test_invalid_arguments_are_rejected(env, args, message):
    with pytest.raises(InputError, match=message):
        open_env_factory(env, args)


@pytest.mark.slow
def test_without_max_episode_steps_the_frame_limit_remains():
    with open_env_factory(MONTEZUMA, {"max_episode_steps": -1}) as env_factory:
        assert env_factory.time_limit == 4500


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    with pytest.raises(InputError, match=r"^Atari needs the 'atari' extra"):
        open_env_factory(MONTEZUMA)
