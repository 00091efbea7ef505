"""The owner of a run: its resources, its callbacks, and the directory that lets it survive any stop."""

import contextlib
import logging
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from hybridrl.core.errors import InputError, RunError
from hybridrl.core.protocols import StorablePolicy
from hybridrl.runs.storage import serialization
from hybridrl.runs.storage.checkpoints import Checkpoints
from hybridrl.runs.storage.metrics_writer import MetricsWriter
from hybridrl.runs.storage.report_file import report
from hybridrl.runs.storage.run_directory import RunDirectory
from hybridrl.runs.storage.saved_policy import POLICY_FILE, SavedPolicy
from hybridrl.runs.training.callbacks import Callback, FunctionCallback, OnCheck, StopTraining
from hybridrl.runs.training.metadata import RunMetadata
from hybridrl.runs.training.phase_timer import PhaseTimer
from hybridrl.runs.training.results import Run, build_summary
from hybridrl.runs.training.saved_run import SavedRun
from hybridrl.runs.training.session import StateSnapshot, TrainingSession


class RunContext(contextlib.ExitStack):
    """Holds a run's environments, workers and lock, and saves the latest snapshot when due and on any error.

    Args:
        out: A new directory for the run. Without one, or a saved run to continue, nothing is written.
        callbacks: The user's callbacks.
        on_check: A function to call as `Callback.on_check`.
    """

    def __init__(
        self,
        out: str | os.PathLike[str] | None,
        callbacks: Iterable[Callback] = (),
        on_check: OnCheck | None = None,
    ):
        super().__init__()
        self.timer = PhaseTimer()
        self.directory = None if out is None else RunDirectory(out)
        if self.directory is not None:
            self.directory.validate_unused()
        self.callbacks = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
        if invalid := [callback for callback in self.callbacks if not isinstance(callback, Callback)]:
            raise InputError(f"callbacks takes instances of hybridrl.Callback, not {invalid[0]!r}.")
        for name in {name for callback in self.callbacks for name in dir(type(callback))} - set(
            dir(Callback)
        ):
            if name.startswith("on_"):
                raise InputError(f"A callback defines {name}, but only on_iteration and on_check are called.")
        self.callbacks += [] if on_check is None else [FunctionCallback(on_check)]
        self.is_stop_requested = False
        self._snapshot: StateSnapshot | None = None
        self._saved_policy: StorablePolicy | None = None

    def start(self, session: TrainingSession, metadata: RunMetadata, saved: SavedRun | None = None) -> None:
        """Create the run directory, or continue in that of `saved`, which must be open in this context."""
        self.session, self.metadata = session, metadata
        self.directory = directory = self.directory if saved is None else saved.directory
        if directory is None:
            return
        serialization.validate_storable(session.state)
        if saved is None:
            self._create_directory(directory)
        space = session.plan.task.spaces.observation
        self._checkpoints = Checkpoints(directory.path, space) if saved is None else saved.checkpoints
        with self._write_files():
            if saved is not None:
                directory.summary_file.unlink(missing_ok=True)
                metadata.write(directory)
            self._metrics_files = MetricsWriter(directory, session.metrics)
            directory.stop_file.unlink(missing_ok=True)
        self._save_time = time.monotonic()
        self.push(self._close_directory)

    def exit_on_sigterm(self) -> None:
        """Turn SIGTERM into an exception, so that the run is saved. A program's own handler is left alone."""
        is_main_thread = threading.current_thread() is threading.main_thread()
        if self.directory is not None and is_main_thread and not signal.getsignal(signal.SIGTERM):
            signal.signal(signal.SIGTERM, _raise_system_exit)
            self.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)

    def update_snapshot(self, take_snapshot: Callable[[], StateSnapshot]) -> None:
        """Call it whenever the run is in a state from which it can be resumed."""
        if self.directory is not None:
            self._snapshot = take_snapshot()
            if time.monotonic() - self._save_time >= self.session.plan.run.checkpoint_seconds:
                self._save_checkpoint()

    def record_iteration(self, online_steps: int) -> None:
        for callback in self.callbacks:
            with self._catch_stop():
                callback.on_iteration(online_steps)

    def record_metrics(self, metrics: dict[str, Any], policy: StorablePolicy) -> None:
        for callback in self.callbacks:
            with self._catch_stop():
                extra = callback.on_check(dict(metrics), SavedPolicy(policy))
                if isinstance(extra, Mapping):  # A lambda may return anything.
                    numbers = {
                        name: _convert_metric(name, value)
                        for name, value in extra.items()
                        if name not in metrics
                    }
                    metrics |= {name: value for name, value in numbers.items() if math.isfinite(value)}
        self.session.metrics.append(metrics)
        if self.directory is not None:
            with self._write_files():
                self._metrics_files.add(metrics)

    def record_policy(self, policy: StorablePolicy) -> None:
        if self.directory is not None and policy is not self._saved_policy:
            with self._write_files():
                SavedPolicy(policy, self.metadata.policy_origin).save(self.directory.path / POLICY_FILE)
            self._saved_policy = policy

    def finish(
        self,
        take_snapshot: Callable[[], StateSnapshot],
        policy: StorablePolicy,
        outcome: dict[str, Any],
        **origin: Any,
    ) -> Run:
        """Write the result. The summary comes last, because it marks the run as finished."""
        session, directory = self.session, self.directory
        saved_policy = SavedPolicy(policy, self.metadata.policy_origin | origin)
        if directory is not None:
            self._snapshot = take_snapshot()
            self._save_checkpoint()
            with self._write_files():
                saved_policy.save(directory.path / POLICY_FILE)
                if (reward := session.plan.learner.learned_reward(session.state)) is not None:
                    from hybridrl.runs.storage.saved_reward import save_reward

                    save_reward(reward, directory.path)
                self._checkpoints.wait()
        summary = build_summary(session, self.metadata.environment.name, outcome)
        if directory is not None:
            with self._write_files():
                report(directory.path, summary=summary)
                directory.write_record(directory.summary_file, summary)
        self._snapshot = None
        return Run(saved_policy, summary, session.metrics, None if directory is None else directory.path)

    def _create_directory(self, directory: RunDirectory) -> None:
        plan, inputs = self.session.plan, {}
        self.enter_context(directory.acquire_lock())
        directory.validate_unused()
        if not isinstance(oracle := plan.settings.get("oracle"), str | None):
            inputs["oracle"] = oracle
        if (
            plan.offline_data is not None
            and plan.run.copy_log
            and not (self.metadata.data or {}).get("paths")
        ):
            inputs["log"] = plan.offline_data.to_storable()
        try:
            with self.timer.phase("saving"):
                self.metadata.write(directory)
                if inputs:
                    serialization.save(directory.inputs_file, inputs)
        except OSError as error:
            directory.clear()
            raise InputError(f"Cannot start a run in '{directory.path}': {error.strerror}.") from error

    def _save_checkpoint(self, error: BaseException | None = None) -> None:
        assert self._snapshot is not None
        self._save_time = time.monotonic()
        with self._write_files():
            checkpoint, replay = self._snapshot.build_checkpoint(error), self.session.plan.sources.replay
            self._checkpoints.save(checkpoint, replay, self._snapshot.replay_cursor)

    def _close_directory(self, _: Any, error: BaseException | None, __: Any) -> None:
        assert self.directory is not None
        self._metrics_files.close()
        with contextlib.suppress(OSError):  # The lock must outlast a commit that is in progress.
            self._checkpoints.wait()
        has_progress = self.metadata.driver == "agent" or self.session.iteration_count
        if isinstance(error, Exception) and not (has_progress or self._checkpoints.exists()):
            self.directory.clear()  # There is nothing to resume, so the next attempt may use the directory.
        elif error is not None and self._snapshot is not None:
            self._record_stop(self.directory, error, self._snapshot.replay_cursor.insert_count)

    def _record_stop(self, directory: RunDirectory, error: BaseException, online_steps: int) -> None:
        """If this save fails too, the previous checkpoint remains valid."""
        signal_name = "Interrupted." if isinstance(error, KeyboardInterrupt) else "Terminated."
        reason = str(error) if isinstance(error, Exception) else signal_name
        resume_hint = f"hybridrl.Agent.resume({str(directory.path)!r})"
        if self.metadata.driver == "simulator":
            resume_hint = self.metadata.format_resume_command(directory.path)
        try:
            self._save_checkpoint(error)
            with self._write_files():
                self._checkpoints.wait()
                directory.write_record(directory.stop_file, {"reason": reason, "online_steps": online_steps})
                report(directory.path)
            message = "The run is saved. Resume it with"
        except RunError, InputError:
            message = "The run could not be saved. Resume from its last checkpoint with"
        logging.getLogger("hybridrl").warning(f"{message}: {resume_hint}")

    @contextlib.contextmanager
    def _catch_stop(self) -> Iterator[None]:
        try:
            yield
        except StopTraining:
            self.is_stop_requested = True

    @contextlib.contextmanager
    def _write_files(self) -> Iterator[None]:
        assert self.directory is not None
        try:
            with self.timer.phase("saving"):
                yield
        except OSError as error:
            raise RunError(f"Cannot write to '{self.directory.path}': {error.strerror or error}.") from error


def _convert_metric(name: str, value: Any) -> float:
    try:
        return float(value)
    except TypeError, ValueError:
        raise InputError(f"on_check must return numbers, but it returned {name}={value!r}.") from None


def _raise_system_exit(signal_number: int, _: Any) -> None:
    raise SystemExit(128 + signal_number)
