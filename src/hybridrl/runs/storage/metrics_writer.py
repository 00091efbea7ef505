"""A run's metrics as JSON Lines and as TensorBoard events."""

import contextlib
import json
import time
from typing import Any

from hybridrl.core.output_files import write_atomically
from hybridrl.runs.storage.run_directory import RunDirectory


class MetricsWriter:
    def __init__(self, directory: RunDirectory, previous_rows: list[dict[str, Any]]):
        """Rewrite both files from `previous_rows`, because a stopped run may be ahead of its checkpoint."""
        self._jsonl_path, self._event_directory = (
            directory.metrics_file,
            directory.path.absolute() / "tensorboard",
        )
        self._writer: Any = None
        if previous_rows or self._jsonl_path.exists():
            write_atomically(self._jsonl_path, "".join(map(_format_line, previous_rows)).encode())
        for path in self._event_directory.glob("events.out.tfevents.*"):
            path.unlink()
        for row in previous_rows:
            self._add_event(row)

    def add(self, row: dict[str, Any]) -> None:
        with self._jsonl_path.open("a") as file:
            file.write(_format_line(row))
        self._add_event(row)

    def close(self) -> None:
        if self._writer is not None:
            with contextlib.suppress(OSError):  # Each event was flushed, and any failure reported then.
                self._writer.close()

    def _add_event(self, row: dict[str, Any]) -> None:
        # Not SummaryWriter, whose thread would hide a full disk and whose file name shows the host.
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import RecordWriter

        if self._writer is None:
            self._event_directory.mkdir(exist_ok=True)
            self._writer = RecordWriter(
                str(self._event_directory / f"events.out.tfevents.{int(time.time())}.hybridrl")
            )
            self._writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        event = Event(wall_time=time.time(), step=_get_step(row))
        for name, value in row.items():
            if isinstance(value, int | float):
                event.summary.value.add(tag=name, simple_value=value)
        self._writer.write(event.SerializeToString())
        self._writer.flush()


def _format_line(row: dict[str, Any]) -> str:
    return json.dumps(row) + "\n"


def _get_step(row: dict[str, Any]) -> int:
    """Offline iterations all have 0 online steps, so the iteration index is their step."""
    return int(row["online_steps"] or row["rounds"] - 1)
