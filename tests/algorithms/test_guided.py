import gymnasium as gym
import jax
import numpy as np
import probes
import pytest
from algorithms.value_support import create_sources

import hybridrl
from hybridrl.algorithms.guided_hyq import (
    GuidedConfig,
    GuidedHyQ,
    compute_munchausen_errors,
    compute_sampling_weights,
)
from hybridrl.algorithms.learner import TaskSpec
from hybridrl.core.protocols import PolicyInput
from hybridrl.data.buffers.n_step_batches import gather_sequences
from hybridrl.data.buffers.transition_buffers import WeightedOfflineBuffer

SMALL = {"preset": "guided", "hidden": [64, 64], "offline_updates": 256, "updates_per_step": 1}
SMALL |= {"check_episodes": 10, "test_episodes": 10}


def create_table(actions, rewards, episodes):
    ends = np.append(np.diff(episodes) != 0, True)
    indices = np.arange(len(actions), dtype=np.float32)[:, None]
    dataset = {"observations": indices, "next_observations": indices + 1, "terminations": ends}
    dataset |= {"actions": np.array(actions), "rewards": np.array(rewards), "episode_ids": np.array(episodes)}
    return hybridrl.load_dataset(dataset).table


def test_rows_weigh_by_their_episodes_return_and_more_at_an_action_change():
    table = create_table([0, 0, 1, 0, 1, 1, 1], [0, 0, 10.0, 2, 0, 6, 0], [0, 0, 0, 1, 1, 2, 2])
    assert compute_sampling_weights(table, 3).tolist() == [1, 1, 3, 0, 0, 0.5, 0.5]
    drawn = WeightedOfflineBuffer(table, compute_sampling_weights(table, 3)).sample_indices(
        60_000, np.random.default_rng(0)
    )
    assert np.bincount(drawn) / 10_000 == pytest.approx([1, 1, 3, 0, 0, 0.5, 0.5], abs=0.04)


@pytest.mark.slow
def test_the_error_keeps_a_fraction_of_the_gap_and_the_gradient_all_of_it():
    def error(log_probability):
        return compute_munchausen_errors(1.0, log_probability, 0.5, 0.9)

    assert jax.value_and_grad(error)(-2.0) == pytest.approx((1 - 0.5 - 0.1 * 2, 1))


def test_a_sequences_ends_are_those_of_the_whole_sequence():
    table = create_table([0] * 5, [0.0, 0, 1, 0, 1], [0, 0, 0, 1, 1])
    complete, ends = (
        gather_sequences(table, np.arange(5), 3, observed_offsets) for observed_offsets in (None, (-1,))
    )
    assert np.array_equal(ends.observations[""][:], complete.observations[""][:][:, [0, -1]])


class Corridor(gym.Env):
    """In each of twelve states one of six actions advances, and only the last step is rewarded."""

    observation_space, action_space = gym.spaces.Discrete(13), gym.spaces.Discrete(6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return 0, {}

    def step(self, action):
        is_right = action == self.position * 5 % 6
        self.position += int(is_right)
        return self.position, float(self.position == 12), self.position == 12 or not is_right, False, {}


@pytest.mark.slow
def test_the_best_episodes_are_followed_where_plain_cloning_follows_the_majority():
    def expert(index):
        return index * 5 % 6

    dataset = hybridrl.collect(Corridor, {expert: 0.2, lambda index: 1: 0.8}, steps=1000)
    assert hybridrl.train(Corridor, dataset, steps=0, settings=SMALL).summary["return_mean"] == 1
    cloned = hybridrl.train(Corridor, dataset, algo="bc", settings={"offline_updates": 32})
    assert cloned.summary["return_mean"] == 0


@pytest.mark.slow
def test_returns_override_a_weak_cloning_loss_on_the_dataset():
    dataset = hybridrl.collect(probes.delayed_reward, lambda observation: 0, steps=100)
    settings = SMALL | {"cloning": 0.01, "temperature": 3, "steps": 3000, "target_return": 0.6}
    run = hybridrl.train(probes.delayed_reward, dataset, settings=settings)
    assert (run.metrics[0]["return_mean"], run.summary["return_mean"]) == (0.5, 1)


@pytest.mark.slow
def test_a_reward_that_widens_the_value_scale_changes_neither_the_policy_nor_the_values():
    dataset = hybridrl.collect(probes.delayed_reward, lambda state: 1, steps=50)
    sources, rng = create_sources(dataset), np.random.default_rng(0)
    # The rates are too low to change the parameters, so only the widening could.
    config = GuidedConfig(hidden=(8,), offline_updates=32, learning_rate=1e-12, averaging=1e-12)
    learner = GuidedHyQ(TaskSpec(dataset.spaces, None, None), config)
    state = learner.init(sources, rng)
    state.train_state.params["head"]["bias"][:] = state.train_state.target_params["head"]["bias"][:] = (
        1,
        0,
        2.6,
    )
    before = learner.update(state, sources, rng)
    sources.replay.add(
        hybridrl.collect(lambda: probes.delayed_reward(200), lambda state: 0, steps=8).table.take(
            np.arange(8)
        )
    )
    after = learner.update(before, sources, rng)

    assert after.normalizers.value.scale > 100 * before.normalizers.value.scale
    policy_input = PolicyInput({"": np.arange(2)}, np.arange(2), None)
    for candidate in (before, after):
        for policy in (learner.policy(candidate), learner.behaviour(candidate).policy):
            assert np.asarray(jax.nn.softmax(policy.values(policy_input)))[:, 1] == pytest.approx(
                0.93, abs=0.01
            )
    assert learner.values(after, policy_input) == pytest.approx(
        learner.values(before, policy_input), rel=1e-4
    )


def test_priorities_are_rejected_rather_than_ignored():
    with pytest.raises(hybridrl.InputError, match="no priorities"):
        hybridrl.train(probes.cliff, settings=SMALL | {"priority_exponent": 0.5})


@pytest.mark.slow
def test_masks_hold_while_it_explores():
    run = hybridrl.train(probes.masked, hybridrl.collect(probes.masked, steps=200), steps=500, settings=SMALL)
    assert run.summary["return_mean"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(("power", "choice"), [(1, 1), (0.4, 0)])
def test_a_reward_power_favors_several_small_rewards_over_one_large(power, choice):
    def env():
        return probes.Scripted([[(10, 1), (30, None)], [(10, None), (10, None)]])

    run = hybridrl.train(env, hybridrl.collect(env, steps=300), steps=100, settings={"reward_power": power})
    assert run.policy.act(0) == choice


@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_large", "layer", "channels"), [(False, "conv_patch1:", 32), (True, "conv1:", 64)]
)
def test_either_encoder_sees_one_pixel_of_a_large_image_and_exports(tmp_path, is_large, layer, channels):
    class SinglePixel(gym.Env):
        observation_space, action_space = (
            gym.spaces.Box(0, 255, (2, 66, 70), np.uint8),
            gym.spaces.Discrete(2),
        )

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.side, self.image = int(self.np_random.integers(2)), np.zeros((2, 66, 70), np.uint8)
            self.image[1, 65, 68 + self.side] = 255  # One pixel apart, in the padded corner.
            return self.image, {}

        def step(self, action):
            return self.image, float(action == self.side), True, False, {}

    settings = SMALL | {"offline_updates": 64, "batch_size": 16, "steps": 16, "large_encoder": is_large}
    hybridrl.train(
        SinglePixel, hybridrl.collect(SinglePixel, steps=100), out=tmp_path / "run", settings=settings
    )
    assert len(hybridrl.load_policy(tmp_path / "run").model.weights[layer]["bias"]) == channels
    assert hybridrl.evaluate(tmp_path / "run", SinglePixel)["return_mean"] == 1
    assert hybridrl.export(tmp_path / "run", onnx=tmp_path / "policy.onnx").exists()  # It checks itself.
