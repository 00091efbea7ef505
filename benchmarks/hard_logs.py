"""The offline datasets of the hard suite. Each is built deterministically."""

import warnings
from pathlib import Path

import gymnasium as gym
import hard_envs
import numpy as np
from race_tasks import PUBLIC_DATASETS

import hybridrl

BEHAVIOR_POLICY_DIRECTORY = Path(__file__).with_name("behavior_policies")
_COLUMNS = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations")
_MAX_METAWORLD_ATTEMPTS = 2000


def get_behavior_policy_path(env_id):
    return BEHAVIOR_POLICY_DIRECTORY / f"{env_id}.safetensors"


def build_locomotion_log(env_id, step_count=100_000, noise_std=0.1):
    """80% of the steps are the behavior policy's, with Gaussian noise, and 20% are random."""
    if not (path := get_behavior_policy_path(env_id)).exists():
        raise FileNotFoundError(f"{path} is missing. Run `hard_suite.py train-behavior --tasks {env_id}`.")
    policy, space, rng = hybridrl.load_policy(path), gym.make(env_id).action_space, np.random.default_rng(0)

    def select_action(observation):
        action = policy.act(observation) + noise_std * space.high * rng.normal(size=space.shape)
        return action.clip(space.low, space.high).astype(np.float32)

    return hybridrl.collect(env_id, {select_action: 0.8, "random": 0.2}, steps=step_count)


def build_metaworld_log(task_name, episode_count=10, noise_std=0.2, noise_correlation=0.8):
    """The first successful episodes of the package's scripted policy, with AR(1) action noise."""
    from metaworld.policies import ENV_POLICY_MAP

    env, rng = hard_envs.make_metaworld_env(task_name), np.random.default_rng(0)
    expert, episodes = ENV_POLICY_MAP[task_name](), []
    innovation_std, noise = noise_std * (1 - noise_correlation**2) ** 0.5, np.zeros(4)

    def select_action(observation):
        noise[:] = noise_correlation * noise + innovation_std * rng.normal(size=4)
        with warnings.catch_warnings(action="ignore"):  # It warns of each action outside [-1, 1].
            action = expert.get_action(observation.astype(np.float64))
        return (action + noise).clip(-1, 1).astype(np.float32)

    for _ in range(_MAX_METAWORLD_ATTEMPTS):
        noise[:] = 0
        episode = _record_episode(env, int(rng.integers(2**31)), select_action)
        if episode[-1]["terminations"]:
            episodes.append(episode)
        if len(episodes) == episode_count:
            return _stack_episodes(episodes)
    raise RuntimeError(
        f"The scripted policy of {task_name} succeeded in {len(episodes)} of {_MAX_METAWORLD_ATTEMPTS} "
        f"episodes, but episode_count={episode_count}."
    )


def build_fetch_log(episode_count=50, noise_std=0.25):
    """Episodes of a scripted policy with Gaussian action noise, failures included."""
    env, rng = hard_envs.make_fetch_env(), np.random.default_rng(0)

    def select_action(observation):
        return (_compute_fetch_action(observation) + rng.normal(0, noise_std, 4)).clip(-1, 1)

    return _stack_episodes([_record_episode(env, seed, select_action) for seed in range(episode_count)])


def build_pusht_log(has_pixels=False):
    """The 206 human demonstrations of Chi et al. 2023, with rewards and images computed from their states.

    The operator stopped each episode before success, so every episode ends by truncation.
    """
    with np.load(PUBLIC_DATASETS / "pusht" / "pusht_arrays.npz") as arrays:
        states, actions, episode_ends = (arrays[name] for name in ("state", "action", "episode_ends"))
    env = hard_envs.make_pusht_pixels_env() if has_pixels else hard_envs.make_pusht_env()
    env.reset(seed=0)
    observations, rewards = [], []
    for state in states:
        hard_envs.set_pusht_state(env.unwrapped, state)
        rewards.append(
            np.float32(min(env.unwrapped._get_coverage() / env.unwrapped.success_threshold, 1) - 1)
        )
        observations.append(env.observation(state) if has_pixels else state)

    def create_row(index, end):
        values = observations[index], actions[index], rewards[index + 1], observations[index + 1]
        return dict(zip(_COLUMNS, (*values, False, index + 2 == end), strict=True))

    bounds = zip([0, *episode_ends[:-1]], episode_ends, strict=True)
    return _stack_episodes(
        [[create_row(index, end) for index in range(start, end - 1)] for start, end in bounds]
    )


def _compute_fetch_action(observation, gain=10, tolerance=0.02):
    """Move above the block, descend, close the gripper, and move the block to the goal."""
    state, block_position = observation["observation"], observation["achieved_goal"]
    displacement, finger_gap = block_position - state[:3], state[9] + state[10]
    is_aligned, has_arrived = (np.linalg.norm(displacement[:size]) <= tolerance for size in (2, 3))
    if not is_aligned:
        displacement[2] += 0.05
    elif has_arrived and finger_gap <= 0.056:
        displacement = observation["desired_goal"] - block_position
    return np.append(gain * displacement, -1 if has_arrived else 1).clip(-1, 1)


def _record_episode(env, seed, select_action):
    observation, _ = env.reset(seed=seed)
    rows, terminated, truncated = [], False, False
    while not (terminated or truncated):
        action = select_action(observation)
        next_observation, reward, terminated, truncated, _ = env.step(action)
        values = observation, action, reward, next_observation, terminated, truncated
        rows.append(dict(zip(_COLUMNS, values, strict=True)))
        observation = next_observation
    return rows


def _stack_episodes(episodes):
    return _stack_values(
        [row | {"episode_ids": index} for index, rows in enumerate(episodes) for row in rows]
    )


def _stack_values(values):
    if isinstance(values[0], dict):
        return {key: _stack_values([value[key] for value in values]) for key in values[0]}
    return np.array(values)
