"""Merging of shards. Files are separate sources unless their episodes continue from one to the next."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hybridrl.data.arrays.allocation import concatenate_arrays
from hybridrl.data.preprocessing.ordering import are_distinct, find_run_ends
from hybridrl.data.schema.column_mapping import END_FLAG_ROLES
from hybridrl.data.schema.raw_dataset import RawDataset


def merge_shards(named_datasets: Sequence[tuple[str, RawDataset]]) -> RawDataset | None:
    """Return one dataset if the files are shards of one table, and otherwise None."""
    raw_datasets, first = [raw for _, raw in named_datasets], named_datasets[0][1]
    shapes = [{key: array.shape[1:] for key, array in raw.arrays.items()} for raw in raw_datasets]
    if (
        len(raw_datasets) == 1
        or not all(map(_is_flat, raw_datasets))
        or any(shape != shapes[0] for shape in shapes)
    ):
        return None
    if not (
        _have_continuing_ids(raw_datasets)
        if "episode" in first.arrays
        else _have_continuing_rows(raw_datasets)
    ):
        return None
    counts = [len(raw.arrays["action"]) for raw in raw_datasets]
    row_numbers = [
        np.arange(count) if raw.row_numbers is None else raw.row_numbers
        for raw, count in zip(raw_datasets, counts, strict=True)
    ]
    return replace(
        first,
        layout=f"{first.layout}, {len(raw_datasets)} files as one table",
        arrays={key: _concatenate_column(raw_datasets, key) for key in first.arrays},
        row_numbers=np.concatenate(row_numbers),
        rules=tuple(dict.fromkeys(rule for raw in raw_datasets for rule in raw.rules)),
        problems=tuple(dict.fromkeys(problem for raw in raw_datasets for problem in raw.problems)),
        files=tuple(zip((name for name, _ in named_datasets), counts, strict=True)),
    )


def _is_flat(raw: RawDataset) -> bool:
    """Return whether `raw` has one row per step in every array. Other layouts store whole episodes."""
    if raw.row_numbers is not None:
        return len(raw.row_numbers) > 0
    arrays, is_foreign_arrays = (
        raw.arrays.values(),
        raw.layout.endswith("arrays") and not raw.header.is_native,
    )
    are_numeric = all(array.ndim and array.size and array.dtype.kind in "biuf" for array in arrays)
    return is_foreign_arrays and are_numeric and len(set(map(len, arrays))) == 1


def _concatenate_column(raw_datasets: Sequence[RawDataset], key: str) -> np.ndarray:
    return concatenate_arrays([raw.arrays[key] for raw in raw_datasets])


def _have_continuing_ids(raw_datasets: Sequence[RawDataset]) -> bool:
    if are_distinct(np.concatenate([np.unique(raw.arrays["episode"]) for raw in raw_datasets])):
        return False
    # Separate datasets may share ids too, but then their steps repeat or their ids restart.
    ids = _concatenate_column(raw_datasets, "episode").ravel()
    if "step" not in raw_datasets[0].arrays:
        run_ids = ids[find_run_ends(ids)]
        return len(run_ids) > 1 and are_distinct(run_ids)
    if len(steps := _concatenate_column(raw_datasets, "step").ravel()) != len(ids):
        return False
    order = np.lexsort((steps, ids))
    strides = np.diff(steps[order])[np.diff(ids[order]) == 0]
    return bool(((strides == 1) | np.isnan(strides)).all())


def _have_continuing_rows(raw_datasets: Sequence[RawDataset]) -> bool:
    """Return whether the steps and observations of each unfinished episode continue in the next file."""
    continuations = []
    for previous, current in itertools.pairwise(raw_datasets):
        if not any(previous.arrays[role][-1].any() for role in END_FLAG_ROLES if role in previous.arrays):
            evidence = [
                np.array_equal(next_values[-1], current.get_parts("obs")[name][0])
                for name, next_values in previous.get_parts("next_obs").items()
                if name in current.get_parts("obs")
            ]
            if "step" in previous.arrays:
                evidence.append(np.array_equal(previous.arrays["step"][-1] + 1, current.arrays["step"][0]))
            continuations.append(bool(evidence) and all(evidence))
    return bool(continuations) and all(continuations)
