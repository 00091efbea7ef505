"""Pessimistic value iteration: offline fitted Q-iteration with an uncertainty penalty at every step.

Jin, Yang and Wang, "Is Pessimism Provably Efficient for Offline RL?", ICML 2021. From f_H = 0:

    f_h = max{ Ê[r + max_a′ f_h+1(s′, a′) | s, a] − Γ_h(s, a),  0 }

Γ is Bernstein's confidence width. With negative rewards, 0 becomes Hy-Q's value for an untried action.
"""

from dataclasses import dataclass
from typing import Any

from hybridrl.algorithms.hyq import HyQ
from hybridrl.algorithms.learner import TaskSpec
from hybridrl.algorithms.tabular import TabularLearner
from hybridrl.core.settings import NonNegative
from hybridrl.oracles.pessimistic import Pessimistic


class Pevi(TabularLearner):
    name = "pevi"

    @dataclass(frozen=True)
    class Config(HyQ.Config):
        penalty: NonNegative = 0.5  # β

    @classmethod
    def defaults(cls, problem: TaskSpec) -> dict[str, Any]:
        return {"offline_share": 1}

    def __init__(self, problem: TaskSpec, config: Config):
        super().__init__(problem, config)
        self.oracle = Pessimistic(self.spaces, self.oracle.features, self.config, config.penalty)
