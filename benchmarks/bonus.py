"""The exploration bonus against the same learner without it, on offline datasets that miss the best path.

pip install gymnasium-robotics  # For the maze.
python benchmarks/bonus.py [GROUP...] [--tasks TASK...] [--bonus 0 1] [--kind distillation]
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from measuring import create_parser, format_values, get_seeds, print_headings, print_row, time_call

import hybridrl


class Detour(gym.Env):
    """One of three actions advances, and the others terminate. Reward: 0.3 at the start, 1 at the end."""

    action_space = gym.spaces.Discrete(3)

    def __init__(self, length=16, noise=None):
        self.correct_actions, self.noise = (
            np.append(1, np.random.default_rng(0).integers(3, size=length - 1)),
            noise,
        )
        position_count = length + 1
        self.observation_space = (
            gym.spaces.Box(-9, 9, (position_count,)) if noise else gym.spaces.Discrete(position_count)
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return self._get_observation(), {}

    def step(self, action):
        is_wrong = bool(action != self.correct_actions[self.position])
        self.position += not is_wrong
        arrived = self.position == len(self.correct_actions)
        return (
            self._get_observation(),
            0.3 if self.position == 0 else float(arrived),
            is_wrong or arrived,
            False,
            {},
        )

    def _get_observation(self):
        if not self.noise:
            return self.position
        return np.float32(
            self.np_random.normal(np.eye(len(self.correct_actions) + 1)[self.position], self.noise)
        )


def make_noisy_detour():
    return Detour(noise=0.05)


class Field(gym.Env):
    """A point in the unit square. The nearest corner gives reward 0.3, and one behind a wall gives 1."""

    observation_space = gym.spaces.Box(0, 1, (2,))
    action_space = gym.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.point, self.steps = self.np_random.uniform(0.2, 0.3, 2), 0
        return np.float32(self.point), {}

    def step(self, action):
        x, y = (self.point + 0.07 * action).clip(0, 1)
        is_blocked = y < 0.6 and (x < 0.5) != (self.point[0] < 0.5)
        self.point, self.steps = np.array([self.point[0] if is_blocked else x, y]), self.steps + 1
        reward = 0.3 * (x < 0.1 and y < 0.1) + (x > 0.7 and y < 0.3)
        return np.float32(self.point), float(reward), bool(reward), self.steps == 50, {}


def make_lake():
    """FrozenLake, 8 by 8 and not slippery, with reward 0.2 in a hole."""
    env = gym.make("FrozenLake8x8-v1", is_slippery=False, max_episode_steps=20)
    return gym.wrappers.TransformReward(env, lambda reward: reward or 0.2 * _is_in_hole(env.unwrapped))


def _is_in_hole(env):
    return env.desc.flat[env.s] == b"H"


class Coasting(gym.Wrapper):
    """MountainCar or Acrobot for 200 steps, with reward 1 at the goal, and 0.001 for a step without force."""

    def __init__(self, env_id="MountainCar-v0"):
        super().__init__(gym.make(env_id, max_episode_steps=200))

    def step(self, action):
        observation, _, terminated, truncated, info = self.env.step(action)
        return observation, terminated + 0.001 * (action == 1), terminated, truncated, info


def make_continuous_car():
    return gym.make("MountainCarContinuous-v0", max_episode_steps=300)


def make_coasting_acrobot():
    return Coasting("Acrobot-v1")


class Maze(gym.Wrapper):
    """MuJoCo's U-shaped point maze, from one end to the other, with reward 1 at the goal and a force cost."""

    def __init__(self):
        import gymnasium_robotics

        gym.register_envs(gymnasium_robotics)
        wall = [1] * 5
        maze_map = [wall, [1, "g", 0, 0, 1], [1, 1, 1, 0, 1], [1, "r", 0, 0, 1], wall]
        super().__init__(gym.make("PointMaze_UMaze-v3", maze_map=maze_map, continuing_task=False))

    def step(self, action):
        observation, reward, *outcome = self.env.step(action)
        return observation, reward - 1e-4 * float(np.square(action).sum()), *outcome


class Task(NamedTuple):
    env: Callable | str
    behavior_policies: dict  # Policies and their fractions of the offline dataset.
    target: float
    steps: int
    learners: tuple[dict, ...]


def mix_with_random(policy):
    return {policy: 0.8, "random": 0.2}


def create_hyq_settings(horizon, *oracles):
    return tuple({"algo": "hyq", "horizon": horizon, "oracle": oracle} for oracle in oracles)


DEEP, RLPD = {"algo": "deep-hyq"}, {"algo": "rlpd"}
TO_A_HOLE = mix_with_random(lambda state: 2 if state < 3 else 1)
GROUPS = {
    "tuned": {
        "Detour": Task(
            Detour,
            mix_with_random(lambda _: 0),
            0.9,
            8000,
            (*create_hyq_settings(16, "tabular", "linear", "mlp"), DEEP),
        ),
        "Noisy detour": Task(
            make_noisy_detour, mix_with_random(lambda _: 0), 0.9, 8000, create_hyq_settings(16, "latent")
        ),
        "Field": Task(Field, mix_with_random(lambda _: np.float32([-1, -1])), 0.9, 8000, (RLPD,)),
        "Lake": Task(
            make_lake, TO_A_HOLE, 0.9, 10_000, (*create_hyq_settings(20, "tabular", "linear"), DEEP)
        ),
        "Lake, longer": Task(make_lake, TO_A_HOLE, 0.9, 60_000, create_hyq_settings(20, "tabular")),
        "Coasting": Task(Coasting, mix_with_random(lambda _: 1), 0.9, 15_000, (DEEP,)),
        "Continuous car": Task(
            make_continuous_car, mix_with_random(lambda _: np.float32([0])), 80, 10_000, (RLPD,)
        ),
    },
    # These were chosen after the design was fixed. Do not change them to suit a result.
    "unseen": {
        "Acrobot": Task(make_coasting_acrobot, mix_with_random(lambda _: 1), 0.9, 20_000, (DEEP,)),
        "Maze": Task(Maze, mix_with_random(lambda _: np.float32([0, 0])), 0.85, 20_000, (RLPD,)),
    },
    "needless": {
        "Pendulum": Task("Pendulum-v1", {"random": 1}, -250, 15_000, (RLPD,)),
        "CartPole": Task(
            "CartPole-v1", {lambda observation: int(observation[2] > 0): 1, "random": 1}, 475, 20_000, (DEEP,)
        ),
        "Slippery lake": Task(
            "FrozenLake-v1", {"random": 1}, 0.25, 30_000, create_hyq_settings(30, "tabular")
        ),
    },
}
EVALUATION_SETTINGS = {"check_every": 500}


def train_once(task, settings, seed):
    dataset = hybridrl.collect(task.env, task.behavior_policies, steps=1000, seed=seed)
    settings_for_run = (
        EVALUATION_SETTINGS | settings | {"steps": task.steps, "target_return": task.target, "seed": seed}
    )
    seconds, run = time_call(hybridrl.train, task.env, dataset, settings=settings_for_run)
    return run.summary | {"cpu": seconds}


def format_results(runs):
    return (
        f"{sum(run['reached_target'] for run in runs)}/{len(runs)}",
        format_values((run["return_mean"] for run in runs), ".3g"),
        ", ".join(f"{run['online_steps'] / 1000:.1f}k" for run in runs),
        ", ".join(f"{run['total_steps'] / 1000:.1f}k" for run in runs),
        f"{np.median([run['cpu'] for run in runs]):.1f}",
    )


def main():
    parser = create_parser(__doc__, seeds=5)
    parser.add_argument("groups", nargs="*", default=list(GROUPS), help=f"any of: {', '.join(GROUPS)}")
    parser.add_argument("--tasks", nargs="+", help="default: all of the groups' tasks")
    parser.add_argument("--bonus", nargs="+", type=float, default=[0, 1], help="the weights to compare")
    parser.add_argument("--kind", help="the setting bonus_kind; default: each learner's own")
    arguments = parser.parse_args()
    tasks = {name: task for group in arguments.groups for name, task in GROUPS.get(group, {}).items()}
    if unknown_names := ({*arguments.groups} - {*GROUPS}) | ({*(arguments.tasks or ())} - {*tasks}):
        parser.error(f"unknown groups or tasks: {', '.join(sorted(unknown_names))}")
    print_headings(
        "Task", "Learner", "Bonus", "Reached", "Final test", "Online steps", "Total steps", "Median CPU s"
    )
    for name in arguments.tasks or tasks:
        for learner, bonus in itertools.product(tasks[name].learners, arguments.bonus):
            settings = learner | {"bonus": bonus, "bonus_kind": arguments.kind}
            runs = [train_once(tasks[name], settings, seed) for seed in get_seeds(arguments)]
            print_row(name, learner.get("oracle", learner["algo"]), f"{bonus:g}", *format_results(runs))


if __name__ == "__main__":
    main()
