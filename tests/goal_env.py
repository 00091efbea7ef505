"""A goal-conditioned environment whose positions identify the episode and the step."""

import gymnasium as gym
import numpy as np

LENGTH = 5


class Corridor(gym.Env):
    """Moves one position a step from a random multiple of 10, and pays 1 at `goal_distance` from there."""

    observation_space = gym.spaces.Dict(
        {name: gym.spaces.Box(0, 10**6, (1,)) for name in ("achieved_goal", "desired_goal")}
    )
    action_space = gym.spaces.Discrete(2)

    def __init__(self, goal_distance=9, terminates_at_goal=False, terminates_at_end=False):
        self.goal_distance, self.terminates_at_goal = goal_distance, terminates_at_goal
        self.terminates_at_end = terminates_at_end

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = np.float32([10 * self.np_random.integers(10**4)])
        self.goal = self.position + self.goal_distance
        return {"achieved_goal": self.position, "desired_goal": self.goal}, {}

    def step(self, action):
        self.position = self.position + 1
        is_at_goal, is_at_end = self.position[0] == self.goal[0], self.position[0] % 10 == LENGTH
        terminated = (is_at_goal and self.terminates_at_goal) or (is_at_end and self.terminates_at_end)
        reward = float(self.compute_reward(self.position, self.goal, {"scale": 1}))
        observation = {"achieved_goal": self.position, "desired_goal": self.goal}
        return observation, reward, bool(terminated), bool(is_at_end and not terminated), {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1).astype(float)
