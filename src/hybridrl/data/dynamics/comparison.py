"""The result of comparing a dataset's rows with simulator steps, and the interface of the methods."""

from typing import NamedTuple, Protocol

import numpy as np

from hybridrl.data.dynamics.samples import Sample

UNCONFIRMED_SCORE = 0.9  # Of an error that is too large, but that the opposite direction does not confirm.


class Discrepancy(NamedTuple):
    """How far one outcome (next observation, reward or termination) is from the simulator's."""

    score: float | None = None  # In units of the threshold of a mismatch. None if too few rows overlap.
    is_precise: bool = False  # Whether more simulator steps would hardly make the test more sensitive.
    detail: str = ""  # The figures, for a message.
    cause: str | None = None  # If the test itself identifies one.
    has_hidden_state: bool = False  # If so, the test gains from many more simulator steps.

    @property
    def is_mismatch(self) -> bool:
        return self.score is not None and self.score >= 1


class Comparison(NamedTuple):
    dynamics: Discrepancy = Discrepancy()
    reward: Discrepancy = Discrepancy()
    termination: Discrepancy = Discrepancy()
    rows: np.ndarray = np.zeros(0, int)  # The dataset's rows that the simulator's steps cover.
    expected_rewards: np.ndarray = np.zeros(0)  # The simulator's, for each of `rows`.
    uses_history: bool = False  # Whether past steps were needed to predict the next observation.

    @property
    def discrepancies(self) -> dict[str, Discrepancy]:
        return {"dynamics": self.dynamics, "rewards": self.reward, "terminations": self.termination}

    @property
    def max_score(self) -> float:
        return max(discrepancy.score or 0 for discrepancy in self.discrepancies.values())


class Comparator(Protocol):
    """Holds simulator steps, and compares any reading of a dataset with them."""

    def compare(self, sample: Sample) -> Comparison:
        """Return the comparison, in which a mismatch has passed every safeguard."""

    def compute_errors(self, sample: Sample, rows: np.ndarray) -> np.ndarray:
        """Return the errors of `rows`, covered or not, in units of the simulator's own. NaN is unknown.

        The last column is the reward's, and the others are the next observation's.
        """
