"""d3rlpy's side of offline_peers.py. Runs in d3rlpy's own environment: python offline_peer.py JOBS_JSON

The last line of its output is a list with each job's result.
"""

import json
import sys
import time

import d3rlpy
import gymnasium as gym
import numpy as np
import torch
from d3rlpy.dataset import Episode, InfiniteBuffer, ReplayBuffer

CONFIGS = {
    ("bc", True): d3rlpy.algos.DiscreteBCConfig,
    ("bc", False): d3rlpy.algos.BCConfig,
    ("cql", True): d3rlpy.algos.DiscreteCQLConfig,
    ("cql", False): d3rlpy.algos.CQLConfig,
}


def read_dataset(path, env):
    """d3rlpy takes the last row of an episode that did not terminate for its final observation alone."""
    columns, episodes = dict(np.load(path)), []
    count = len(columns["rewards"])
    for rows in np.split(np.arange(count), np.flatnonzero(np.diff(columns["episode_ids"])) + 1):
        terminated, observations = bool(columns["terminations"][rows[-1]]), columns["observations"][rows]
        if not terminated:
            observations = np.vstack([observations, columns["next_observations"][rows[-1]]])
            rows = np.append(rows, rows[-1])
        actions, rewards = (columns[name][rows].reshape(len(rows), -1) for name in ("actions", "rewards"))
        episodes.append(Episode(observations, actions, rewards, terminated))
    buffer = ReplayBuffer(InfiniteBuffer(), episodes=episodes, env=env)
    assert buffer.transition_count == count
    return buffer, columns["observations"]


def build_algorithm(job, env, observations):
    discrete, settings = isinstance(env.action_space, gym.spaces.Discrete), dict(job["settings"])
    encoder = d3rlpy.models.VectorEncoderFactory(settings.pop("hidden"))
    networks = ["actor_", "critic_"] if (job["algo"], discrete) == ("cql", False) else [""]
    settings |= {f"{network}encoder_factory": encoder for network in networks}
    scalers = d3rlpy.preprocessing
    settings["observation_scaler"] = scalers.StandardObservationScaler(
        observations.mean(0), observations.std(0)
    )
    if not discrete:
        settings["action_scaler"] = scalers.MinMaxActionScaler(env.action_space.low, env.action_space.high)
    algorithm = CONFIGS[job["algo"], discrete](**settings).create(device="cpu")
    algorithm.build_with_env(env)
    return algorithm


def run_updates(algorithm, buffer, updates):
    """What `fit` does, without its logging."""
    for _ in range(updates):
        algorithm.update(buffer.sample_transition_batch(algorithm.batch_size))


def compute_mean_return(algorithm, name, episodes, seed):
    envs, total = [gym.make(name) for _ in range(episodes)], 0.0
    active = [(env, env.reset(seed=seed * episodes + index)[0]) for index, env in enumerate(envs)]
    while active:
        actions, previous, active = (
            algorithm.predict(np.array([observation for _, observation in active])),
            active,
            [],
        )
        for (env, _), action in zip(previous, actions, strict=True):
            observation, reward, terminated, truncated, _ = env.step(action)
            total += float(reward)
            if not (terminated or truncated):
                active.append((env, observation))
    return total / episodes


def run_job(job):
    """The final policy's mean return or, with `episodes` 0, the CPU seconds of one update."""
    d3rlpy.seed(job["seed"])
    env = gym.make(job["env"])
    buffer, observations = read_dataset(job["log"], env)
    algorithm = build_algorithm(job, env, observations)
    if job["episodes"]:
        run_updates(algorithm, buffer, job["updates"])
        return compute_mean_return(algorithm, job["env"], job["episodes"], job["seed"])
    run_updates(algorithm, buffer, 3)
    started = time.process_time()
    run_updates(algorithm, buffer, job["updates"])
    return (time.process_time() - started) / job["updates"]


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(json.dumps([run_job(job) for job in json.loads(sys.argv[1])]))
