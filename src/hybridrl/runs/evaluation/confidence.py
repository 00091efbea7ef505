"""The sequential test of a target, and confidence intervals for the mean of episodes in a known range.

The test bets against the hypothesis that a policy's mean is at most m (Waudby-Smith and Ramdas, 2024). With a
floor L on the episodes' values x, a stake of 1 grows after n episodes to

    W_n(m) = mean over f of  Π_i (1 + f · ((x_i − L) / (m − L) − 1))

for a fixed grid of bet fractions f. A run starts with a capital of 1, stakes part of it on each policy that
it tests, and confirms the target once stake · W reaches 1/α. An abandoned test returns stake · min(W, 1). So
the policies that miss the target can only turn the capital into a supermartingale, and by Ville's inequality
any of them is ever confirmed with a probability of at most α.
"""

import bisect
import math

import numpy as np

from hybridrl.core.statistics import compute_t_quantile

ERROR_RATE = 0.05
TEST_ERROR_RATE = 0.045  # α. The rest of `ERROR_RATE` is for the interval of a confirmed metric.
_BET_FRACTIONS = 0.999 * (1 - ((np.arange(128) + 0.5) / 128) ** 8)  # Dense near 1, for reliable policies.
_MAX_EPISODES = 2**20


def compute_stake(capital: float) -> float:
    """Return the next stake. Were every test to lose its own, the k-th would be 1/k³ − 1/(k + 1)³."""
    return capital - (capital ** (-1 / 3) + 1) ** -3


def compute_log_wealth(values: np.ndarray, floor: float, mean: float) -> float:
    """Return log W(`mean`) after `values`."""
    if mean <= floor:
        return math.inf
    return _mix_bets(len(values) * _compute_growth_rates(values, floor, mean))


def count_required_episodes(values: np.ndarray, floor: float, target: float, stake: float) -> float:
    """Return how many episodes distributed like `values` would confirm `target`, or infinity.

    So the episodes themselves confirm it if the result is at most `len(values)`.

    Args:
        values: One value for each episode, none below `floor`.
        floor: The lowest value that an episode can have.
        target: The mean to confirm.
        stake: The test's part of the run's capital.
    """
    if target <= floor:
        return 1
    growth_rates, threshold = _compute_growth_rates(values, floor, target), -math.log(TEST_ERROR_RATE * stake)
    count = bisect.bisect(range(_MAX_EPISODES), False, key=lambda n: _mix_bets(n * growth_rates) >= threshold)
    return count if count < _MAX_EPISODES else math.inf


def compute_sequential_interval(
    values: np.ndarray, low: float, high: float, test_number: int, error_rate: float = ERROR_RATE
) -> list[float]:
    """Return an interval that holds after any number of episodes, and for all of a run's tests at once.

    Args:
        values: One value for each episode.
        low: The lowest value that an episode can have.
        high: The highest.
        test_number: The position of this test in the run, from 1.
        error_rate: The probability that any such interval of the run misses its mean.
    """
    threshold = -math.log(error_rate / 2 / (test_number * (test_number + 1)))
    return [_find_lower_bound(values, low, threshold), 0.0 - _find_lower_bound(-values, -high, threshold)]


def compute_fixed_interval(values: np.ndarray, low: float, high: float) -> list[float]:
    """Return a 95% interval for a number of episodes that was fixed in advance.

    Each end is Gaffke's bound, a quantile of the mean under flat Dirichlet weights with one more episode at
    `low` or `high`. A beta distribution with the same moments stands for that mean, so for two-valued
    episodes this is Clopper and Pearson's interval.
    """
    bounds = []
    for extreme, probability in ((low, ERROR_RATE / 2), (high, 1 - ERROR_RATE / 2)):
        points = np.append(values, extreme)
        bound, width = points.min(), np.ptp(points)
        if width:
            scaled = (points - bound) / width
            mean = scaled.mean()
            concentration = mean * (1 - mean) * (len(points) + 1) / scaled.var() - 1
            bound += width * _compute_beta_quantile(
                mean * concentration, (1 - mean) * concentration, probability
            )
        bounds.append(float(bound))
    return bounds


def compute_student_interval(values: np.ndarray) -> list[float] | None:
    """Return a 95% interval that assumes a normal sample mean, or None for fewer than two `values`."""
    if (count := len(values)) < 2:
        return None
    margin = compute_t_quantile(1 - ERROR_RATE / 2, count - 1) * float(values.std(ddof=1)) / math.sqrt(count)
    return [float(values.mean()) - margin, float(values.mean()) + margin]


def _compute_beta_quantile(alpha: float, beta: float, probability: float) -> float:
    """Integrate the density of the logit, since importing SciPy would take a sixth of a short run."""
    logits = math.log(alpha / beta) + np.linspace(-25, 25, 20_001) * math.sqrt(1 / alpha + 1 / beta)
    log_densities = alpha * logits - (alpha + beta) * np.logaddexp(0, logits)
    densities = np.exp(log_densities - log_densities.max())
    logit = np.interp(probability, (densities.cumsum() - densities / 2) / densities.sum(), logits)
    return float(np.exp(-np.logaddexp(0, -logit)))


def _compute_growth_rates(values: np.ndarray, floor: float, mean: float) -> np.ndarray:
    """Return the mean growth of the log wealth in one episode, for each bet fraction."""
    return np.log1p(np.outer(_BET_FRACTIONS, (values - floor) / (mean - floor) - 1)).mean(axis=1)


def _mix_bets(log_wealths: np.ndarray) -> float:
    return float(np.logaddexp.reduce(log_wealths)) - math.log(len(log_wealths))


def _find_lower_bound(values: np.ndarray, floor: float, threshold: float) -> float:
    """Bisect for the largest mean whose log wealth, which falls as the mean rises, reaches `threshold`."""
    rejected, accepted = floor, float(values.mean())
    for _ in range(30):
        mean = (rejected + accepted) / 2
        if compute_log_wealth(values, floor, mean) >= threshold:
            rejected = mean
        else:
            accepted = mean
    return rejected
