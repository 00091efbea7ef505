"""How many episodes each stage of evaluation gets."""

import math
from dataclasses import dataclass

from hybridrl.runs.evaluation.budget import EvaluationBudget, EvaluationConfig

MIN_EPISODES, DEFAULT_EPISODES, _MAX_SHORT_EPISODES = 20, 100, 500  # Behind a result.
_MIN_STEPS = 6000  # Behind a result: where episodes are short, rare failures are cheap to look for.
_AFFORDABLE_EPISODES = 130  # A test that needs no more is never postponed in favour of training.


@dataclass(frozen=True)
class SampleSizes:
    config: EvaluationConfig
    budget: EvaluationBudget
    episode_length: float
    has_baseline: bool

    @property
    def min_result(self) -> int:
        """The episodes behind any result, however early they confirm a target."""
        count = min(max(_MIN_STEPS / self.episode_length, MIN_EPISODES), _MAX_SHORT_EPISODES)
        return self.config.test_episodes or int(count)

    @property
    def max_test(self) -> float:
        default = max(_MAX_SHORT_EPISODES, 2 * self.budget.planned_steps / self.episode_length)
        return self.config.check_episodes or default

    @property
    def final(self) -> int:
        """Without a baseline, a short run's final evaluation takes about as many steps as its training."""
        trained_count = (self.budget.online_steps or self.budget.planned_steps) / self.episode_length
        default = DEFAULT_EPISODES if self.has_baseline else min(trained_count, DEFAULT_EPISODES)
        count = self.config.test_episodes or max(self.min_result, default)
        if math.isinf(self.budget.remaining):
            count = min(count, max(MIN_EPISODES / 2, self.budget.final_allowance / self.episode_length))
        return int(count)

    def count_affordable(self, ideal_count: float, available_steps: float) -> float:
        """Return the longest test worth starting now, if the best possible policy needs `ideal_count`.

        A longer one waits for a better policy, until training has cost about as much as it would add.
        """
        count = max(_AFFORDABLE_EPISODES, self.min_result, 1.5 * ideal_count)
        count += 2 * self.budget.online_steps / self.episode_length
        return min(count, available_steps / self.episode_length / (1 + self.has_baseline), self.max_test)
