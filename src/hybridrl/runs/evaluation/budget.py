"""The settings of evaluation, and how its simulator steps are divided among its stages."""

import math
from dataclasses import dataclass

from hybridrl.core.settings import Count, CountOrZero, Positive

_PRELIMINARY_FRACTION = 0.4
_FINAL_FRACTION = 0.4  # The rest of an allowance is for sequential tests, or else the final selection.


@dataclass(frozen=True)
class EvaluationConfig:
    check_every: Count | None = None  # Online steps between evaluations. The gap grows to a tenth of all.
    check_episodes: Count | None = None  # The maximum number of episodes in a sequential test.
    test_episodes: Count | None = None  # The minimum number of episodes behind the result.
    evaluation_steps: CountOrZero | None = None  # A hard limit on all steps that are not for training.
    verification_share: Positive | None = None  # A soft limit, as a fraction of the online steps.


@dataclass(frozen=True)
class EvaluationBudget:
    """The steps available to evaluation at one moment of a run.

    Args:
        online_steps: The online steps so far.
        planned_steps: The online budget. For an offline run, the learner's default one.
        progress: The fraction of training that is done.
        spent: The evaluation steps since the run started or was last extended.
        allowance: The evaluation steps planned for that period, by which evaluations are paced.
        remaining: The steps left under the hard limits.
    """

    online_steps: int
    planned_steps: int
    progress: float = 1
    spent: int = 0
    allowance: float = math.inf
    remaining: float = math.inf

    @property
    def final_allowance(self) -> float:
        return _FINAL_FRACTION * self.allowance

    @property
    def reserve(self) -> float:
        """The steps that a hard limit keeps for the final evaluation."""
        return 0 if math.isinf(self.remaining) else self.final_allowance

    @property
    def preliminary_allowance(self) -> float:
        """The steps that a preliminary evaluation can take now and keep to the pace."""
        return _PRELIMINARY_FRACTION * self.allowance * (0.1 + 0.9 * self.progress) - self.spent
