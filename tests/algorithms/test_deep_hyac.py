import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest

import hybridrl
from hybridrl.algorithms.catalogue import choose_algorithm
from hybridrl.algorithms.hyac.config import (
    HyacConfig,
    compute_discount,
    compute_imitation_weight,
    derive_settings,
)
from hybridrl.algorithms.hyac.guidance import compute_trust
from hybridrl.algorithms.hyac.losses import compute_imitation_weights, compute_mode_distances
from hybridrl.algorithms.hyac.profile import profile_dataset
from hybridrl.algorithms.learner import TaskSpec
from hybridrl.data.buffers.transition_buffers import OfflineBuffer
from hybridrl.envs.gym_spaces import describe_spaces
from hybridrl.nets.histogram import decode_histogram, encode_histogram
from hybridrl.nets.histogram_critics import apply_critics, init_critics
from hybridrl.nets.mixture_actor import ActorOutput
from hybridrl.nets.network import BUILT_IN
from hybridrl.nets.position_control import find_position_indices
from hybridrl.nets.whitening import fit_whitening

EPISODE_STEPS = 12


class Fork(gym.Env):
    """A position-controlled point. It pays 1 at the last step for a detour to either side of its start."""

    observation_space = gym.spaces.Box(-100, 100, (3,))  # The position, the start and the step.
    action_space = gym.spaces.Box(-100, 100, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.float32([start := self.np_random.uniform(-60, 60), start, 0])
        return self.state, {}

    def step(self, action):
        position, start, step = self.state
        self.state = np.float32([(position + action[0]) / 2, start, step + 1])
        terminated = bool(step + 1 == EPISODE_STEPS)
        return self.state, float(terminated and abs(self.state[0] - start) > 10), terminated, False, {}


def collect_fork_demonstrations():
    """Half of the episodes go each way, so the mean of their first actions goes nowhere."""
    rng = np.random.default_rng(0)

    def demonstrate(observation):
        position, start, _ = observation
        return np.float32([position + 4 * (np.sign(position - start) or rng.choice([-1, 1]))])

    return hybridrl.collect(Fork, demonstrate, steps=100 * EPISODE_STEPS)


def create_profile(dataset, env):
    spaces = describe_spaces(env.observation_space, env.action_space)
    return spaces, profile_dataset(OfflineBuffer(dataset.table), spaces, 0.95, EPISODE_STEPS, 1.0)


def test_a_histogram_keeps_its_mean():
    values = np.float32([0.1, 0.337, 0.5, 0.9])
    probabilities = encode_histogram(values, 51)
    assert probabilities.sum(-1) == pytest.approx(1)
    assert decode_histogram(np.log(np.asarray(probabilities) + 1e-20)) == pytest.approx(values, abs=1e-4)


def test_stored_statistics_reproduce_those_of_their_batch():
    rng = np.random.default_rng(0)
    weights, inputs = init_critics(rng, 3, (8, 8), 2, 5, BUILT_IN), rng.normal(4, 3, (64, 3))
    logits, statistics = apply_critics(BUILT_IN, weights, inputs, use_batch_statistics=True)
    assert statistics["statistics0"]["mean"] == pytest.approx(
        inputs.mean(0)[None] @ weights["critic0"]["weight"]
    )
    assert apply_critics(BUILT_IN, weights | statistics, inputs[:1])[0] == pytest.approx(logits[:, :1])


def test_the_distance_is_to_the_nearest_mode():
    means = np.arctanh([[[-0.9], [0.9]]])
    output = ActorOutput(means, logits=np.zeros((1, 2)), log_std=None)
    expected = 0.1**2 + 2 * 0.3**2 * np.log(2)  # The squared error, and the cost of a probability of ½.
    assert compute_mode_distances(output, np.array([[0.8]]), 1) == pytest.approx(expected, abs=1e-5)
    assert compute_mode_distances(
        ActorOutput(means[:, :1], None, None), np.array([[0.8]]), 1
    ) == pytest.approx(1.7**2)


def test_outside_the_elite_only_advantageous_actions_are_imitated():
    weights = compute_imitation_weights(jnp.array([-3.0, 3, -3, 3]), np.array([True, True, False, False]))
    assert weights == pytest.approx([1 / np.e, np.e, 0, 0.2 * np.e])


def test_whitening_amplifies_a_small_difference_but_not_a_quiet_entry():
    rng, space = (
        np.random.default_rng(0),
        describe_spaces(gym.spaces.Box(-9, 9, (4,)), Fork.action_space).observation,
    )
    sample = rng.normal(size=(4000, 4)) * [1, 0.1, 1, 1e-3]
    sample[:, 1] += sample[:, 0]
    (leaf,) = space.leaves
    features, layer = fit_whitening(space, {leaf.name: sample}, scarcity=1.0)
    gains = np.linalg.norm(
        (np.float32([[1, 1, 0, 0], [1, -1, 0, 0]]) * features.gains[leaf.name]) @ layer["weight"], axis=1
    )
    assert gains[1] > 4 * gains[0]
    assert features.gains[leaf.name][3] == pytest.approx(1 / 2.5, rel=0.05)


def test_position_control_needs_an_entry_that_lags_behind_the_action():
    rng = np.random.default_rng(0)
    observations = rng.uniform(0, 100, (500, 3))
    actions = observations[:, [2, 0]] + rng.normal(0, 5, (500, 2))

    def find_indices(rate):
        next_observations = observations.copy()
        next_observations[:, [2, 0]] += rate * (actions - observations[:, [2, 0]])
        return find_position_indices(observations, actions, next_observations)

    assert find_indices(0.4).tolist() == [2, 0]
    assert find_indices(0) is None
    assert find_indices(1) is None  # The observation only repeats the previous action.


@pytest.mark.parametrize("source", ["controller", "operator"])
def test_a_plants_setpoints_are_not_position_control(source):
    rng = np.random.default_rng(0)
    observations = rng.uniform(0, 100, (2000, 1))
    rare_steps = 20 * (rng.random((2000, 1)) < 0.02)
    offsets = 0.1 * (50 - observations) if source == "controller" else rare_steps
    assert find_position_indices(observations, observations + offsets, observations + 0.4 * offsets) is None


def test_settings_follow_from_the_task_and_the_dataset():
    assert [compute_discount(limit) for limit in (10, 200, 1000, None)] == [0.95, 0.9875, 0.99, 0.99]
    assert [compute_imitation_weight(variance) for variance in (0, 0.1, 1 / 3)] == pytest.approx([4, 2, 0.36])
    spaces, profile = create_profile(collect_fork_demonstrations(), Fork)
    derived = derive_settings(HyacConfig(), spaces, EPISODE_STEPS, profile)
    assert (derived.chunk_length, derived.modes) == (4, 4)
    requested = derive_settings(HyacConfig(chunk_length=9, hidden=(7,)), spaces, EPISODE_STEPS, profile)
    assert (requested.n_step, requested.actor_hidden) == (9, (7,))
    assert derive_settings(HyacConfig(), spaces, EPISODE_STEPS, None).imitation == 0


def test_trust_lasts_only_for_demonstrations():
    _, demonstrations = create_profile(collect_fork_demonstrations(), Fork)
    assert (demonstrations.elite_score, demonstrations.top_score) == (1, 1)
    mediocre = demonstrations._replace(has_sparse_rewards=False, position_indices=None)
    equal, better = np.ones(30), np.r_[np.zeros(20), np.full(10, 2)]
    assert [compute_trust(scores, demonstrations, half_lives=2) for scores in (equal, better)] == [1, 0.6]
    assert [compute_trust(scores, mediocre, half_lives=2) for scores in (equal, better)] == [0.25, 0.075]


def test_tied_failures_are_not_elite():
    dataset = hybridrl.collect(
        Fork, [lambda state: state[:1] + 4, *(lambda state: state[:1] for _ in range(3))], steps=480
    )
    _, profile = create_profile(dataset, Fork)
    assert profile.elite_score == 1
    assert len(profile.elite_rows) == EPISODE_STEPS * dataset.episode_returns.sum() > 0


@pytest.mark.parametrize(
    ("observation_size", "setting_names", "is_teleoperated", "expected"),
    [
        (3, [], False, "rlpd"),
        (3, [], True, "deep-hyac"),
        (3, ["modes"], False, "deep-hyac"),
        (20, ["hidden"], False, "deep-hyac"),
        *((20, [name], False, "rlpd") for name in ("preset", "bonus", "cloning")),
    ],
)
def test_auto_chooses_by_size_dataset_and_settings(
    observation_size, setting_names, is_teleoperated, expected
):
    spaces = describe_spaces(gym.spaces.Box(-100, 100, (observation_size,)), Fork.action_space)
    tables = [collect_fork_demonstrations().table] if is_teleoperated else []
    assert choose_algorithm("auto", TaskSpec(spaces, None, 200), setting_names, tables) == expected


@pytest.mark.slow
def test_a_chunked_policy_commits_to_one_mode_and_exports(tmp_path):
    settings = {"hidden": [32, 32], "batch_size": 64, "pretraining_updates": 700, "offline_updates": 1}
    run = hybridrl.train(
        Fork, collect_fork_demonstrations(), steps=0, out=tmp_path / "run", settings=settings
    )
    assert run.summary["algo"] == "deep-hyac"
    policy, env = hybridrl.load_policy(tmp_path / "run"), Fork()
    session = onnxruntime.InferenceSession(hybridrl.export(policy, onnx=tmp_path / "policy.onnx"))
    for seed in range(8):
        observation, chunk = env.reset(seed=seed)[0], np.zeros((1, 4), np.float32)
        policy.reset()
        for step in range(EPISODE_STEPS):
            action = policy.act(observation)
            assert step or abs(action[0] - observation[0]) > 3  # The demonstrations have ±4, with mean 0.
            inputs = {"observation": observation[None], "step": np.array([step]), "state.chunk": chunk}
            exported, chunk = session.run(["action", "next_state.chunk"], inputs)
            assert exported[0] == pytest.approx(action, abs=1e-3)
            observation, reward, *_ = env.step(action)
        assert reward == 1
