"""A run's checkpoint: one state file, and the replay buffer segments that it lists.

A save writes only the new slots of the replay buffer. Renaming the state file commits the save, so a crash
at any time leaves either the old checkpoint or the new one. A thread writes the segments and calls `fsync`.
"""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from hybridrl.core.errors import InputError
from hybridrl.core.output_files import flush_to_disk
from hybridrl.core.spaces import Space
from hybridrl.data.buffers.transition_buffers import ReplayBuffer, ReplayCursor
from hybridrl.runs.storage import serialization
from hybridrl.runs.storage.migrations import migrate_fields
from hybridrl.runs.storage.tensor_files import Arrays

_MAX_SEGMENT_BYTES = 2**26  # Loading holds one segment in memory at a time.
_MIN_SEGMENT_BYTES = 2**20  # A smaller segment is merged into the next, which bounds the number of files.


class ReplaySegment(NamedTuple):
    """The file `number`, which holds the slots written from position `first` up to `stop`."""

    number: int
    first: int
    stop: int


class StoredReplay(NamedTuple):
    cursor: ReplayCursor
    extent: tuple[int, int]
    spans: tuple[ReplaySegment, ...]


class Checkpoints:
    """Saves and loads the checkpoint of the run in `run_directory`."""

    def __init__(self, run_directory: Path, observation_space: Space):
        self._directory, self._observation_space = run_directory / "checkpoint", observation_space
        self._state_file = self._directory / "state.safetensors"
        self._uncommitted_file = self._directory / ".state.safetensors.partial"
        self._stored = StoredReplay(ReplayCursor(), (0, 0), ())
        self._executor = ThreadPoolExecutor(1)
        self._pending_commit: Future[None] | None = None

    def exists(self) -> bool:
        return self._state_file.exists()

    def load(self, replay: ReplayBuffer) -> Any:
        """Restore `replay`, and return the content that was saved with it. None before the first save."""
        if not self.exists():
            return None
        self._stored, content = serialization.load(self._state_file, self._observation_space)
        if replay.capacity < self._stored.cursor.written - self._stored.extent[0]:
            raise create_step_budget_error(self._stored.cursor.insert_count)
        segments = ((segment.first, self._load_segment(segment)) for segment in self._stored.spans)
        replay.restore(self._stored.cursor, self._stored.extent, segments)
        return content

    def save(self, content: Any, replay: ReplayBuffer, cursor: ReplayCursor) -> None:
        """Save `content`, and `replay` as it was at `cursor`.

        Raises:
            OSError: This save could not be written, or the previous one could not be committed.
            InputError: `content` contains a value that could not be loaded again.
        """
        self.wait()
        self._directory.mkdir(exist_ok=True)
        kept, new = self._plan_segments(replay, cursor)
        stored = StoredReplay(cursor, replay.extent, (*kept, *new))
        columns = {segment: _get_columns(segment, replay) for segment in new}
        # The thread reads observations without a copy, which is safe until the ring buffer wraps around.
        free_slots = min((segment.first + replay.capacity - cursor.written for segment in new), default=0)
        is_deferred = free_slots > replay.capacity // 2
        try:
            if not is_deferred:
                self._write_segments(columns)
            serialization.save(self._uncommitted_file, (stored, content))
        except OSError, InputError:
            self._remove_unlisted_files()
            raise
        self._pending_commit = self._executor.submit(
            self._commit, stored, new, columns if is_deferred else {}, replay
        )

    def wait(self) -> None:
        """Block until the latest save is committed, and raise its error if it failed."""
        if self._pending_commit is not None:
            error, self._pending_commit = self._pending_commit.exception(), None
            if error is not None:
                raise error

    def _load_segment(self, segment: ReplaySegment) -> Arrays:
        columns = serialization.load(self._get_path(segment), self._observation_space)
        return migrate_fields("transition-table", columns)

    def _plan_segments(
        self, replay: ReplayBuffer, cursor: ReplayCursor
    ) -> tuple[list[ReplaySegment], list[ReplaySegment]]:
        """Return the stored segments that are still valid, and the segments to write."""
        slot_bytes = sum(column[0].nbytes for column in replay.columns.values())
        oldest, start = replay.extent[0], self._stored.cursor.settled
        kept = [segment for segment in self._stored.spans if segment.stop > oldest]
        if kept and (kept[-1].stop - kept[-1].first) * slot_bytes < _MIN_SEGMENT_BYTES:
            start = min(start, kept.pop().first)
        next_number = 1 + max((segment.number for segment in self._stored.spans), default=0)
        max_length = _MAX_SEGMENT_BYTES // slot_bytes + 1
        ranges = _split_range(max(start, oldest), cursor.written, max_length, replay.capacity)
        return kept, [ReplaySegment(number, *bounds) for number, bounds in enumerate(ranges, next_number)]

    def _write_segments(self, columns_by_segment: dict[ReplaySegment, Arrays]) -> None:
        for segment, columns in columns_by_segment.items():
            serialization.save(self._get_path(segment), columns)

    def _commit(
        self,
        stored: StoredReplay,
        new: list[ReplaySegment],
        deferred: dict[ReplaySegment, Arrays],
        replay: ReplayBuffer,
    ) -> None:
        try:
            self._write_segments(deferred)
        except OSError:
            self._remove_unlisted_files()
            raise
        if any(segment.first < replay.extent[0] for segment in deferred):
            return  # The ring buffer overwrote a segment during the write. The previous checkpoint remains.
        inputs = self._directory.parent.glob("inputs.*")  # It may be large, so it is first flushed here.
        for path in (*inputs, *map(self._get_path, new), self._uncommitted_file):
            flush_to_disk(path)
        self._uncommitted_file.replace(self._state_file)
        self._stored = stored
        flush_to_disk(self._directory)
        self._remove_unlisted_files()

    def _remove_unlisted_files(self) -> None:
        unlisted = {*self._directory.glob("replay-*")} - set(map(self._get_path, self._stored.spans))
        for path in (*unlisted, *self._directory.glob(".tmp*"), self._uncommitted_file):
            path.unlink(missing_ok=True)

    def _get_path(self, segment: ReplaySegment) -> Path:
        return self._directory / f"replay-{segment.number:06d}.safetensors"


def create_step_budget_error(online_steps: int) -> InputError:
    return InputError(
        "steps (--steps) and total_steps are the run's total budget, "
        f"and it has already taken {online_steps:,} online steps."
    )


def _get_columns(segment: ReplaySegment, replay: ReplayBuffer) -> Arrays:
    """Observations are views, because they are immutable. The other columns are mutable, and are copied."""
    slots = slice(segment.first % replay.capacity, (segment.stop - 1) % replay.capacity + 1)
    return {
        name: column[slots] if name.startswith("observations/") else column[slots].copy()
        for name, column in replay.columns.items()
    }


def _split_range(first: int, stop: int, max_length: int, capacity: int) -> Iterator[tuple[int, int]]:
    """Split the positions into ranges of at most `max_length` that do not cross the ring buffer's end."""
    while first < stop:
        end = min(stop, first + max_length, first - first % capacity + capacity)
        yield first, end
        first = end
