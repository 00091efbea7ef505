"""Train the behavior policies from which the hard suite's locomotion logs are collected."""

import math

from hard_logs import get_behavior_policy_path
from hard_tasks import PUBLISHED_RETURNS

import hybridrl

_TOLERANCE = 0.15  # Of the target return.
_EPISODE_COUNT = 20
_BISECTION_COUNT = 8


def train_behavior_policy(env_id, seed, steps, settings):
    """Train online only, until a policy scores a third of the best published return at 200,000 steps."""
    if (path := get_behavior_policy_path(env_id)).exists():
        print(f"{path} exists. To replace it, delete it and the cached log of {env_id}.")
        return
    target = PUBLISHED_RETURNS[env_id][200_000] / 3

    def save_if_near_target(metrics, policy):
        mean_return = metrics.get("return_mean", math.nan)
        print(f"{env_id}: return {mean_return:,.0f} at {metrics['online_steps']:,} steps", flush=True)
        if mean_return >= (1 - _TOLERANCE) * target and weaken_to_target(policy, env_id, target):
            policy.save(path)
            raise hybridrl.StopTraining

    settings = {"workers": 0, "test_episodes": 2} | settings
    hybridrl.train(env_id, steps=steps, seed=seed, settings=settings, on_check=save_if_near_target)
    if not path.exists():
        raise SystemExit(f"No policy for {env_id} reached {target:,.0f}. Try more --steps or another --seed.")


def weaken_to_target(policy, env_id, target):
    """Scale the output layer down until `policy` scores `target`, and return whether it does.

    A return can rise several times over between two evaluations, so no evaluated policy need be near it.
    """
    head, low, high, factor = policy.model.weights["actor_head"], 0.5, 1.0, 1.0
    for _ in range(_BISECTION_COUNT):
        policy.model.weights["actor_head"] = {name: factor * array for name, array in head.items()}
        mean_return = hybridrl.evaluate(policy, env_id, episodes=_EPISODE_COUNT, workers=0)["return_mean"]
        print(f"{env_id}: return {mean_return:,.0f} with outputs scaled by {factor:.3f}", flush=True)
        if abs(mean_return / target - 1) <= _TOLERANCE:
            return True
        if mean_return < target and factor == 1:
            break
        low, high = (factor, high) if mean_return < target else (low, factor)
        factor = (low + high) / 2
    policy.model.weights["actor_head"] = head
    return False
