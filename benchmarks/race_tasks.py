"""The tasks of the race: an environment, a log, and the return to reach."""

import runpy
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import hybridrl

ROOT = Path(__file__).resolve().parents[1]
PUBLIC_DATASETS = ROOT.parent / "shared" / "data"
LOG_STEPS = 20_000


@dataclass(frozen=True)
class Task:
    env: str
    target: float
    public_log: str | None = None
    logged_policy: Callable | None = None  # Builds the policy that collects the half which is not random.
    env_args: dict = field(default_factory=dict)
    peers: tuple[str, ...] = ("stable_baselines3", "sbx")

    @property
    def name(self):
        return self.env.rpartition(":")[2]

    def log(self, directory):
        if self.public_log:
            return PUBLIC_DATASETS / self.public_log
        if not (path := directory / f"{self.name}-log.npz").exists():
            policies = [self.logged_policy(), "random"]
            hybridrl.collect(self.env, policies, steps=LOG_STEPS, env_args=self.env_args, out=path)
        return path


def noisy(policy, deviation):
    rng = np.random.default_rng(0)
    return lambda observation: np.clip(rng.normal(policy(observation), deviation), -1, 1)


def car_driver():
    return runpy.run_path(str(ROOT / "examples/mountain_car.py"))["push_with_velocity"]


def throttle_driver():
    return noisy(lambda observation: [np.sign(observation[1])], 0.3)


def maze_walker():
    """The U is open to the right: detour by that column whenever the goal is in another row."""

    def steer(observation):
        (x, y, *velocity), goal = observation["observation"], observation["desired_goal"]
        row, goal_row = round(y), round(goal[1])
        waypoint = goal if row == goal_row else (1, goal_row if x > 0.7 else row)
        return 3 * (np.array(waypoint) - (x, y)) - 0.7 * np.array(velocity)

    return noisy(steer, 0.7)


def reacher_arm():
    """Pull the fingertip toward the target through the transposed Jacobian, with some damping."""

    def torques(observation):
        shoulder, elbow = np.arctan2(observation[2:4], observation[:2])
        links = [0.1 * np.array([-np.sin(angle), np.cos(angle)]) for angle in (shoulder, shoulder + elbow)]
        return -20 * np.array([links[0] + links[1], links[1]]) @ observation[8:10] - 0.03 * observation[6:8]

    return noisy(torques, 0.1)


def half_trained_balancer():
    """Online training stopped early, and then shaken enough to fall."""
    run = hybridrl.train("InvertedDoublePendulum-v5", target_return=1000)
    return noisy(run.policy.act, 0.2)


SBX = ("sbx",)
TASKS = [
    Task("CartPole-v1", 475, "d3rlpy/cartpole_v1.1.0.h5"),
    Task("Acrobot-v1", -100, "coach/acrobot_dataset.csv"),
    Task("MountainCar-v0", -110, logged_policy=car_driver),
    Task("Pendulum-v1", -200, "d3rlpy/pendulum_v1.1.0.h5"),
    Task("MountainCarContinuous-v0", 90, logged_policy=throttle_driver, peers=SBX),
    Task("gymnasium_robotics:PointMaze_UMaze-v3", 0.9, None, maze_walker, {"continuing_task": False}, SBX),
    Task("Reacher-v5", -5, logged_policy=reacher_arm, peers=SBX),
    Task("InvertedDoublePendulum-v5", 9000, logged_policy=half_trained_balancer, peers=SBX),
]
