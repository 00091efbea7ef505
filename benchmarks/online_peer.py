"""Stable-Baselines3's PPO or DQN with the RL Zoo's settings, for online_peers.py.

Runs in the peers' own environment, and prints one line of JSON a run:
python online_peer.py quality|speed TASK STEPS SEED...
"""

import json
import sys
import time

import stable_baselines3 as sb3
from online_peer_tasks import TASKS, compute_mean_return
from race_peer import TUNED
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

# The number of environment instances, whether to normalize, and PPO's arguments.
TUNED_PPO = {
    "CartPole-v1": (
        8,
        False,
        {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20}
        | {
            "learning_rate": lambda remaining: 1e-3 * remaining,
            "clip_range": lambda remaining: 0.2 * remaining,
        },
    ),
    "Acrobot-v1": (16, True, {"n_steps": 256, "gae_lambda": 0.94, "n_epochs": 4}),
    "Pendulum-v1": (
        4,
        False,
        {"n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3, "use_sde": True, "sde_sample_freq": 4},
    ),
}


def build_model(task, seed):
    if task.algo == "dqn":
        return sb3.DQN("MlpPolicy", task.env, **TUNED[task.env][1], seed=seed, device="cpu")
    env_count, normalise, settings = TUNED_PPO[task.env]
    env = make_vec_env(task.env, env_count, seed)
    return sb3.PPO("MlpPolicy", VecNormalize(env) if normalise else env, **settings, seed=seed, device="cpu")


def measure_quality(task, steps, seed):
    model = build_model(task, seed).learn(steps)
    normaliser = model.get_vec_normalize_env()

    def act(observations):
        inputs = observations if normaliser is None else normaliser.normalize_obs(observations)
        return model.predict(inputs, deterministic=True)[0]

    return {"last": compute_mean_return(task.env, act, seed)}


def measure_speed(task, steps, seed):
    """Its time, and the settings that give hybridrl the same work."""
    model = build_model(task, seed)
    model.learning_starts = 0
    started = time.process_time()
    model.learn(steps)
    seconds = time.process_time() - started
    updates = max(int(state["step"]) for state in model.policy.optimizer.state.values())
    if task.algo == "dqn":
        matching_settings = {
            "hidden": model.policy.net_arch,
            "updates_per_step": updates / steps,
            "n_step": 1,
        }
    else:
        matching_settings = {
            "hidden": model.policy.net_arch["pi"],
            "environments": model.n_envs,
            "epochs": model.n_epochs,
        }
        matching_settings["round_steps"] = model.n_steps * model.n_envs
    return {
        "seconds": seconds,
        "updates": updates,
        "settings": matching_settings | {"batch_size": model.batch_size},
    }


def main(mode, name, steps, *seeds):
    for seed in map(int, seeds):
        print(
            json.dumps(
                {"quality": measure_quality, "speed": measure_speed}[mode](TASKS[name], int(steps), seed)
            ),
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
