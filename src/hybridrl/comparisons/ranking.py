"""Rank the arms, and test whether the best is significantly ahead of each other arm."""

import math
from typing import NamedTuple

from hybridrl.comparisons.results import Arm, Comparison
from hybridrl.comparisons.statistics import is_significantly_lower

_MIN_SEEDS_FOR_SIGNIFICANCE = 4


class ArmRanking(NamedTuple):
    headline: str
    sentence: str
    is_clear: bool


def rank_arms(comparison: Comparison) -> list[ArmRanking]:
    """Return one ranking per dataset, of its arms and the online-only arms."""
    arms = comparison.arms.values()
    dataset_names = list(dict.fromkeys(arm.log for arm in arms if arm.log is not None)) or [""]
    groups = [[arm for arm in arms if arm.log in (name, None)] for name in dataset_names]
    if len(groups) > 1 and all(len(group) == 1 for group in groups):  # Only the datasets differ.
        groups = [list(arms)]
    return [_rank_group(group) for group in groups if len(group) > 1]


def _rank_group(arms: list[Arm]) -> ArmRanking:
    best, *others = sorted(arms, key=_get_arm_sort_key)
    if best.score is None:
        return ArmRanking("No run finished", "There is nothing to compare.", False)
    worse = [
        arm for arm in others if is_significantly_lower(_get_run_sort_keys(best), _get_run_sort_keys(arm))
    ]
    tied = [arm for arm in others if arm not in worse]
    if _get_arm_sort_key(best) == _get_arm_sort_key(others[0]):
        result = "shares first place"
    elif best.total_steps_to_target is not None:
        result = "reached the target in the fewest simulator steps"
    else:
        result = "reached the target most often" if best.reached else "has the highest return"
    sentences = [f"It is clearly ahead of {_join_names(worse)}."] if worse else []
    if tied and len(best.runs) < _MIN_SEEDS_FOR_SIGNIFICANCE:
        sentences.append(
            f"That could be chance: the test needs at least {_MIN_SEEDS_FOR_SIGNIFICANCE} seeds."
        )
    elif tied:
        sentences.append(f"These seeds do not distinguish it from {_join_names(tied)}.")
    if any(run.failure for arm in arms for run in arm.runs):
        sentences.append("Failed runs were ranked last.")
    return ArmRanking(f"{best.name} {result}", " ".join(sentences), not tied)


def _get_arm_sort_key(arm: Arm) -> tuple[float, ...]:
    return _fill_missing(arm.total_steps_to_target), -arm.reached, -arm.score.value if arm.score else math.inf


def _get_run_sort_keys(arm: Arm) -> list[tuple[float, float]]:
    """Sort by ascending total steps to the target, and then by descending return."""
    return [
        (_fill_missing(run.get_cost_to_target("total_steps")), -run.summary.get("return_mean", -math.inf))
        for run in arm.runs
    ]


def _fill_missing(cost: float | None) -> float:
    return math.inf if cost is None else cost


def _join_names(arms: list[Arm]) -> str:
    *first, last = (arm.name for arm in arms)
    return f"{', '.join(first)} and {last}" if first else last
