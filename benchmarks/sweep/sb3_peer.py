"""Stable-Baselines3's CPU seconds for a job of `algorithms.py`. Runs in the peers' environment."""

import json
import sys
import time

import stable_baselines3 as sb3
from stable_baselines3.common.env_util import make_vec_env


def build_model(job):
    settings = job["settings"]
    env = make_vec_env(job["env"], settings["environments"], job["seed"])
    shared_arguments = {
        "batch_size": settings["batch_size"],
        "policy_kwargs": {"net_arch": settings["hidden"]},
        "device": "cpu",
    }
    if settings["algo"] == "ppo":
        steps = settings["round_steps"] // env.num_envs
        return sb3.PPO("MlpPolicy", env, n_steps=steps, n_epochs=settings["epochs"], **shared_arguments)
    kind = {"dqn": sb3.DQN, "sac": sb3.SAC}[settings["algo"]]
    warmup_steps = max(job["steps"] - job["updates"], 0)
    return kind(
        "MlpPolicy", env, learning_starts=warmup_steps, train_freq=1, gradient_steps=-1, **shared_arguments
    )


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    model, started = build_model(job), time.process_time()
    model.learn(job["steps"])
    print(time.process_time() - started)
