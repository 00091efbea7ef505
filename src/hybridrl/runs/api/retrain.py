"""Continue a saved run on a new dataset, with no simulator."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.core.transitions import Transitions, TransitionTable
from hybridrl.data.loading import Categories, load_with_spaces, merge_reading_options
from hybridrl.runs.training.callbacks import Callback
from hybridrl.runs.training.external_trainer import NO_BUDGET, ExternalTrainer
from hybridrl.runs.training.offline_data import OfflineData, describe_data_sources
from hybridrl.runs.training.plan import gather_settings
from hybridrl.runs.training.results import Run
from hybridrl.runs.training.run_context import RunContext
from hybridrl.runs.training.saved_run import SavedRun


def retrain(
    run: str | os.PathLike[str] | Run,
    data: Any,
    *,
    out: str | os.PathLike[str] | None = None,
    columns: Mapping[str, Any] | None = None,
    category: Categories | None = None,
    drop_invalid_rows: bool = False,
    encoding: str | None = None,
    original_data: Any = None,
    reward: Any = None,
    settings: Mapping[str, Any] | None = None,
    callbacks: Iterable[Callback] = (),
) -> Run:
    """Continue `run` with `data` as its online experience. Nothing is verified.

    A learner that is offline or on-policy adds `data` to its offline dataset instead.

    Args:
        run: A run directory, or a `Run` that has one. It is left as it is.
        data: The new transitions, as anything that `load_dataset` takes.
        out: A new directory for the result.
        columns: The column names of `data` by role, where they are not recognised.
        category: The text values of a column, which are read as 0, 1, 2.
        drop_invalid_rows: Whether to drop rows with an unreadable cell, instead of rejecting the dataset.
        encoding: The encoding of text files. The default is UTF-8.
        original_data: The run's original dataset, if it has moved.
        reward: The reward function, if it was a Python object or `module:name`.
        settings: Settings to change, as in `resume`.
        callbacks: Instances of `Callback`.
    """
    columns = merge_reading_options(columns, category, drop_invalid_rows, encoding)
    with RunContext(out, callbacks) as context:
        with SavedRun.open(run) as saved:
            task, changes = saved.metadata.task, gather_settings(None, settings, {})
            dataset = load_with_spaces(data, task.spaces, task.limits, columns)
            new_data, record = (
                OfflineData.from_dataset(dataset),
                describe_data_sources(dataset, data, columns),
            )
            is_offline = _is_offline_for_learner(saved, new_data, reward)
            offline_data = saved.load_offline_data(original_data)
            if is_offline:
                offline_data = new_data if offline_data is None else offline_data.concatenate(new_data)
            trainer = ExternalTrainer.restore(saved, "logs", offline_data, reward, changes, context)
        trainer.metadata.retrained = {"run": str(saved.directory.path), "data": record}
        if is_offline:
            trainer.metadata.data = _merge_records(trainer.metadata.data, record)
        trainer.start()
        for problem in dataset.problems:
            trainer.session.add_warning(problem)
        for reading in saved.metadata.readings:
            trainer.session.add_warning(
                f"In the run's original dataset, {reading.description}. "
                "The new data cannot be checked without a simulator, and is read as it is stored."
            )
        if is_offline:
            for _ in range(trainer.plan.learner.offline_rounds):
                trainer.update()
                trainer.record_metrics()
                if context.is_stop_requested:
                    break
        else:
            _learn_as_experience(trainer, new_data.table)
        return trainer.finish()


def _is_offline_for_learner(saved: SavedRun, new_data: OfflineData, reward: Any) -> bool:
    """Also initializes a learner on `new_data`, which rejects a dataset that lacks what it needs."""
    settings = saved.metadata.settings | NO_BUDGET
    if settings["offline_share"] == 0:
        if saved.make_plan(settings, None, reward, None).learner.on_policy:
            raise InputError(
                f"{settings['algo']} learns only from its own rollouts, so logs cannot retrain it."
            )
        settings["offline_share"] = 0.5
    plan = saved.make_plan(settings, new_data, reward, None)
    plan.learner.init(plan.sources, np.random.default_rng(0))
    return plan.learner.on_policy or not plan.steps


def _merge_records(old: dict[str, Any] | None, new: dict[str, Any]) -> dict[str, Any]:
    if old is None:
        return new
    totals = {key: old[key] + new[key] for key in ("sources", "transitions")}
    return new | totals | {"paths": None, "fingerprint": None}


def _learn_as_experience(trainer: ExternalTrainer, table: TransitionTable) -> None:
    """Insert all rows before any update, unless the replay buffer would overwrite some of them unread."""
    replay, unread_count = trainer.plan.sources.replay, 0
    start = replay.take_snapshot().written
    for transitions in _interleave_episodes(
        table, trainer.plan.learner.collector.width, trainer.next_episode_id
    ):
        replay.add(transitions)
        unread_count += len(transitions)
        if replay.take_snapshot().written - start > replay.capacity // 2:
            trainer.update()
            start, unread_count = replay.take_snapshot().written, 0
            if trainer.context.is_stop_requested:
                break
    if unread_count:
        trainer.update()
    trainer.record_metrics()


def _interleave_episodes(table: TransitionTable, env_count: int, first_id: int) -> Iterator[Transitions]:
    """Yield the table's contiguous sequences, `env_count` at a time, in the order of a runner."""
    first_rows = np.setdiff1d(np.arange(len(table)), table.next_row_indices)
    for start in range(0, len(first_rows), env_count):
        rows = first_rows[start : start + env_count]
        episode_ids = first_id + start + np.arange(len(rows))
        while len(rows):
            batch = table.take(rows)
            steps = np.zeros_like(episode_ids) if batch.steps is None else batch.steps
            yield replace(batch, episode_ids=episode_ids, steps=steps)
            has_next = table.next_row_indices[rows] >= 0
            rows, episode_ids = table.next_row_indices[rows][has_next], episode_ids[has_next]
