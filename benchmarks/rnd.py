"""rnd against ppo on sparse tasks, with default settings and equal steps."""

import itertools

import gymnasium as gym
import numpy as np
from measuring import create_parser, format_values, get_seeds, print_headings, print_row

import hybridrl


class Ledge(gym.Env):
    """At each position one of two actions advances and the other terminates. Only the end gives reward."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, length=24):
        self.observation_space = gym.spaces.Discrete(length + 1)
        self.correct_actions = np.random.default_rng(0).integers(2, size=length)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return self.position, {}

    def step(self, action):
        is_wrong = bool(action != self.correct_actions[self.position])
        self.position += not is_wrong
        arrived = self.position == len(self.correct_actions)
        return self.position, float(arrived), is_wrong or arrived, False, {}


class Hilltop(gym.Wrapper):
    """MountainCar with reward 1 at the flag, and 0 otherwise."""

    def __init__(self):
        super().__init__(gym.make("MountainCar-v0"))

    def step(self, action):
        observation, _, terminated, truncated, info = self.env.step(action)
        return observation, float(terminated), terminated, truncated, info


def main():
    parser = create_parser(__doc__, seeds=5)
    parser.add_argument("--steps", type=int, default=80_000)
    arguments = parser.parse_args()
    print_headings("Task", "Learner", "Solved", "Success in the final test", "Online steps", "Total steps")
    for task, algo in itertools.product((Ledge, Hilltop), ("ppo", "rnd")):
        runs = [
            hybridrl.train(task, algo=algo, steps=arguments.steps, target_return=0.9, seed=seed).summary
            for seed in get_seeds(arguments)
        ]
        cells = [task.__name__, algo, f"{sum(run['reached_target'] for run in runs)}/{len(runs)}"]
        cells += [format_values((run["return_mean"] for run in runs), ".2f")]
        for key in ("online_steps", "total_steps"):
            cells += [", ".join(f"{run[key] / 1000:.0f}k" for run in runs)]
        print_row(*cells)


if __name__ == "__main__":
    main()
