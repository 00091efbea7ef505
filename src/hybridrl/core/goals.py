"""The reward and termination of a goal-conditioned task, as functions of an achieved and a desired goal."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

ACHIEVED_GOAL, DESIRED_GOAL = "achieved_goal", "desired_goal"  # The names of the observation's leaves.

type GoalFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]


class GoalFunctionError(Exception):
    """The environment's function failed on goals alone, for example because it needs `info`."""


@dataclass(frozen=True)
class GoalFunctions:
    """Each function maps N achieved goals and N desired goals to N values, or raises `GoalFunctionError`.

    A wrapper may change what the environment returns, so compare them with stored transitions before use.

    Args:
        compute_rewards: The environment's `compute_reward`.
        compute_terminations: Its `compute_terminated`, or a function that is always false.
    """

    compute_rewards: GoalFunction
    compute_terminations: GoalFunction
