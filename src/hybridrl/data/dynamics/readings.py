"""Other ways to read a dataset: each undoes one common recording convention or error."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from hybridrl.core.spaces import UNBOUNDED_THRESHOLD, EnvSpaces
from hybridrl.data.dataset import Dataset, DatasetSource
from hybridrl.data.dynamics.samples import Sample, get_leaves
from hybridrl.data.preprocessing.ordering import find_starts

_MAX_SWAPS = 28  # All pairs of 8 actions or action entries.
_MAX_OBSERVATION_SWAPS = 6

type Kind = Literal[
    "normalized_actions", "scaled_actions", "swapped_actions", "swapped_action_entries", "delayed_actions",
    "swapped_observation_entries", "post_action_observations", "cumulative_rewards", "shifted_rewards",
]  # fmt: skip


class Reading(NamedTuple):
    """A transformation of a dataset's rows. run.json stores the fields."""

    kind: Kind
    arguments: Sequence[Any] = ()
    excluded_sources: Sequence[int] = ()  # The indices of the dataset's sources that are right as stored.

    @property
    def description(self) -> str:
        """What the reading takes the dataset to hold."""
        templates = {
            "normalized_actions": "its actions are normalized to ±1, not in the units of the action space",
            "scaled_actions": "its actions have the effect of {0:.3g} times their value",
            "swapped_actions": "its actions {0} and {1} are swapped",
            "swapped_action_entries": "its columns action[{0}] and action[{1}] are swapped",
            "delayed_actions": "its actions take effect one row later than the simulator's",
            "swapped_observation_entries": "its columns {0}[{1}] and {0}[{2}] are swapped",
            "post_action_observations": "each row holds the observation after its action, a shift of one row",
            "cumulative_rewards": "its rewards are cumulative within each episode",
            "shifted_rewards": "each reward is shifted by one row (reward_shift={0})",
        }
        return templates[self.kind].format(*("obs" if value == "" else value for value in self.arguments))

    @property
    def note(self) -> str:
        """The message for a dataset to which the reading is applied."""
        count = len(self.excluded_sources)
        note = f"The dataset agrees with the simulator only if {self.description}. It is read that way"
        return f"{note}, except for {count} of its sources, which agree as stored." if count else f"{note}."

    @property
    def is_recording_convention(self) -> bool:
        """False if a real system may differ from its simulator in this way, so that the rows are right."""
        return self.kind not in ("scaled_actions", "delayed_actions")

    @property
    def changes_rewards(self) -> bool:
        return self.kind in ("cumulative_rewards", "shifted_rewards")

    def apply_to_sample(self, sample: Sample) -> Sample:
        changes = self._compute_changes(sample, sample.spaces, sample.is_first)
        if self.kind == "cumulative_rewards":  # A segment that starts in mid-episode lacks the previous sum.
            changes["rewards"][sample.is_first & (sample.steps != 0)] = np.nan
        return replace(sample, **changes)

    def apply_to_source(self, source: DatasetSource) -> DatasetSource:
        episodes = source.episodes
        if self.kind == "normalized_actions" and not _are_within_unit_range(episodes.actions):
            return source  # A source that is too small to have been sampled may be in the right units.
        is_first = np.ones(len(episodes.rows), bool) if episodes.ends is None else find_starts(episodes.ends)
        if episodes.steps is not None:
            is_first = is_first | (np.diff(episodes.steps, prepend=0) != 1)
        elif episodes.may_hide_resets and source.limits.time_limit:
            positions = np.arange(len(is_first))
            is_first = (
                positions - np.maximum.accumulate(positions * is_first)
            ) % source.limits.time_limit == 0
        changes = self._compute_changes(episodes, source.spaces, is_first)
        report = replace(
            episodes.report,
            rules=[*episodes.report.rules, f"By the simulator's evidence, {self.description}."],
        )
        return DatasetSource.build(
            source.name, replace(episodes, report=report, **changes), source.spaces, source.limits
        )

    def _compute_changes(self, rows: Any, spaces: EnvSpaces, is_first: np.ndarray) -> dict[str, Any]:
        """Return the new fields of `rows`, a `Sample` or `Episodes` whose segments start at `is_first`."""
        actions, (leaf,) = rows.actions, spaces.action.leaves
        fields: list[Any] = [self.kind, *self.arguments]
        match fields:
            case ("normalized_actions",):
                low, high = (bound.reshape(leaf.shape) for bound in leaf.bounds)
                return {
                    "actions": ((high + low) / 2 + (high - low) / 2 * actions.clip(-1, 1)).astype(leaf.dtype)
                }
            case "scaled_actions", factor:
                return {"actions": factor * actions}
            case "swapped_actions", first, second:
                return {
                    "actions": np.select(
                        [actions == first, actions == second], [second, first], actions
                    ).astype(leaf.dtype)
                }
            case "swapped_action_entries", first, second:
                return {"actions": _swap_entries(actions, first, second)}
            case ("delayed_actions",):
                return {
                    "actions": np.roll(actions, 1, axis=0),
                    "next_observation_indices": np.where(is_first, -1, rows.next_observation_indices),
                }
            case "swapped_observation_entries", name, first, second:
                return {
                    "observations": rows.observations
                    | {name: _swap_entries(rows.observations[name][:], first, second)}
                }
            case ("post_action_observations",):  # The first row's observation was never recorded.
                indices = rows.observation_indices
                changes = {
                    "observation_indices": np.where(is_first, indices, np.roll(indices, 1)),
                    "next_observation_indices": np.where(is_first, -1, indices),
                }
                if rows.rewards is not None:  # A terminal row is dropped only for its reward.
                    changes["rewards"] = np.where(is_first & rows.terminated, np.nan, rows.rewards)
                return changes
            case ("cumulative_rewards",):
                return {"rewards": rows.rewards - np.where(is_first, 0, np.roll(rows.rewards, 1))}
            case "shifted_rewards", shift:
                return {
                    "rewards": np.where(
                        np.roll(is_first, -1) if shift == 1 else is_first,
                        np.nan,
                        np.roll(rows.rewards, -shift),
                    )
                }
        raise ValueError(f"Unknown reading: kind={self.kind!r}, arguments={self.arguments!r}.")


def apply_readings(dataset: Dataset, readings: Sequence[Reading]) -> Dataset:
    """Return `dataset` under `readings`, which are applied in order. `dataset` is not modified."""
    for reading in readings:
        dataset = Dataset(
            [
                source if index in reading.excluded_sources else reading.apply_to_source(source)
                for index, source in enumerate(dataset.sources)
            ]
        )
    return dataset


def apply_to_sample(sample: Sample, readings: Sequence[Reading]) -> Sample:
    for reading in readings:
        sample = reading.apply_to_sample(sample)
    return sample


def list_dynamics_readings(logged: Sample, simulated: Sample) -> list[Reading]:
    """Return the readings that may explain why the next observations of `logged` are not the simulator's."""
    (leaf,), readings = logged.spaces.action.leaves, []
    if not logged.is_first.all():
        readings += [Reading("post_action_observations"), Reading("delayed_actions")]
    if logged.spaces.action.is_discrete:
        values = range(int(leaf.low[0]), int(leaf.high[0]) + 1)
        readings += [
            Reading("swapped_actions", pair)
            for pair in itertools.islice(itertools.combinations(values, 2), _MAX_SWAPS)
        ]
    else:
        pairs = itertools.islice(itertools.combinations(range(leaf.size), 2), _MAX_SWAPS)
        readings += [
            Reading("swapped_action_entries", pair)
            for pair in pairs
            if leaf.kind != "categorical" or leaf.counts[pair[0]] == leaf.counts[pair[1]]
        ]
    if leaf.kind == "real":
        bounds = np.array(leaf.bounds)
        if may_be_normalized(logged):
            readings.append(Reading("normalized_actions"))
        readings += [Reading("scaled_actions", (factor,)) for factor in (-1, 0.5, 2)]
        if logged.is_in_bounds.mean() < 0.9 and np.isfinite(bounds).all():
            readings.append(
                Reading("scaled_actions", (float(abs(bounds).max() / abs(logged.actions).max()),))
            )
    return readings + _list_observation_swaps(logged, simulated)


def may_be_normalized(logged: Sample) -> bool:
    """Whether the actions lie in ±1, unlike the bounds of their space."""
    (leaf,) = logged.spaces.action.leaves
    bounds = np.array(leaf.bounds)
    if leaf.kind != "real" or abs(bounds).max() >= UNBOUNDED_THRESHOLD or (bounds.T == [-1, 1]).all():
        return False
    return _are_within_unit_range(logged.actions)


def _are_within_unit_range(actions: np.ndarray) -> bool:
    return bool((abs(actions) <= 1.001).mean() > 0.75)  # A Gaussian policy's samples may exceed ±1.


def list_reward_readings(logged: Sample) -> list[Reading]:
    """Return the readings that may explain why the rewards of `logged` are not the simulator's."""
    if logged.is_first.all():
        return []
    return [
        Reading("cumulative_rewards"),
        Reading("shifted_rewards", (1,)),
        Reading("shifted_rewards", (-1,)),
    ]


def _list_observation_swaps(logged: Sample, simulated: Sample) -> list[Reading]:
    """Return the swaps that best align the quantiles of two entries and their changes with `simulated`."""
    candidates = []
    for leaf in get_leaves(logged.spaces):
        if leaf.kind != "real" or leaf.size < 2:
            continue
        first, second = (_compute_quantiles(sample, leaf.name) for sample in (logged, simulated))
        first, second = first[..., :, None], second[..., None, :]
        costs = (abs(first - second).sum(axis=0) / ((abs(first) + abs(second)).sum(axis=0) + 1e-9)).sum(
            axis=0
        )
        gains = np.triu(np.diag(costs)[:, None] + np.diag(costs) - costs - costs.T + 1e3, 1)
        # The order of entries that are constant within an episode has no evidence in their own changes.
        is_moving = abs(second[:, 1, 0]).max(axis=0) > 0
        gains *= is_moving[:, None] | is_moving
        for index in np.argsort(-gains, axis=None)[:_MAX_OBSERVATION_SWAPS]:
            if gain := gains.flat[index]:
                candidates.append((-gain, leaf.name, *divmod(int(index), len(gains))))
    return [
        Reading("swapped_observation_entries", candidate[1:])
        for candidate in sorted(candidates)[:_MAX_OBSERVATION_SWAPS]
    ]


def _compute_quantiles(sample: Sample, name: str) -> np.ndarray:
    """Return (quantiles, 2, entries), of the values of the leaf `name` and of their changes."""
    is_known = sample.next_observation_indices >= 0
    before, after = (
        sample.observations[name][indices[is_known]].astype(float)
        for indices in (sample.observation_indices, sample.next_observation_indices)
    )
    return np.quantile(np.stack([before, after - before], axis=1), [0.1, 0.3, 0.5, 0.7, 0.9], axis=0)


def _swap_entries(values: np.ndarray, first: int, second: int) -> np.ndarray:
    result = np.array(values).reshape(len(values), -1)
    result[:, [first, second]] = result[:, [second, first]]
    return result.reshape(values.shape)
