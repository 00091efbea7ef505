"""The base class of the tabular learners: Hy-Q's collection and policy, with the tabular oracle."""

import math
from dataclasses import replace
from typing import ClassVar

from hybridrl.algorithms.hyq import HyQ
from hybridrl.algorithms.learner import TaskSpec
from hybridrl.core.errors import InputError
from hybridrl.oracles.tabular import count_states


class TabularLearner(HyQ):
    name: ClassVar[str]

    def __init__(self, problem: TaskSpec, config: HyQ.Config):
        if not problem.spaces.action.is_discrete:
            raise InputError(
                f"{self.name} needs a Discrete action space, not {problem.spaces.action.layout}."
            )
        if count_states(problem.spaces.observation) == math.inf or config.oracle not in (None, "tabular"):
            raise InputError(
                f"{self.name} is tabular: it takes Discrete, MultiDiscrete or MultiBinary observations, "
                "and no other oracle. Use algo='hyq'."
            )
        super().__init__(problem, replace(config, oracle="tabular"))
