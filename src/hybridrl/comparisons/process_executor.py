"""Run jobs in a pool of local worker processes. Each process runs one job at a time, and is reused."""

import collections
import multiprocessing.connection
import os
import pickle
from collections.abc import Generator, Sequence
from typing import Any

from hybridrl.comparisons.jobs import MAX_ATTEMPTS, Job, get_thread_limits
from hybridrl.core.pickling import pickle_with_closures
from hybridrl.core.runtime import get_core_count
from hybridrl.envs.workers.pool import ProcessWorker, close_workers
from hybridrl.envs.workers.server import Request, exit_with_parent

_SHUTDOWN_TIMEOUT_SECONDS = 30  # A terminated run saves a checkpoint before it exits.
_STDERR_DESCRIPTOR = 2


def run_in_processes(jobs: Sequence[Job], process_count: int | None) -> Generator[tuple[Job, str | None]]:
    """Yield each job as it ends, with its error message or None. Closing the generator ends the workers."""
    core_count = get_core_count()
    process_count = process_count or core_count
    # Thread limits do not depend on the number of jobs left, so that a rerun's times are comparable.
    environment = get_thread_limits(max(1, core_count // process_count))
    if "XLA_PYTHON_CLIENT_PREALLOCATE" not in os.environ:
        environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The workers may share a GPU.
    pending = collections.deque((job, 1) for job in jobs)
    workers: dict[Any, ProcessWorker] = {}  # Both are keyed by the worker's connection.
    running: dict[Any, tuple[Job, int]] = {}
    try:
        while pending or running:
            while pending and len(running) < process_count:
                if len(running) == len(workers):
                    worker = ProcessWorker(pickle.dumps(_JobRunner), environment, _STDERR_DESCRIPTOR)
                    workers[worker.connection] = worker
                connection = next(connection for connection in workers if connection not in running)
                job, attempt = running[connection] = pending.popleft()
                workers[connection].send(Request(0, "run_job", pickle_with_closures(job)))
            connection = multiprocessing.connection.wait(list(running))[0]
            job, attempt = running.pop(connection)
            try:
                reply = workers[connection].receive(0)
            except EOFError as error:
                workers.pop(connection).request_close()
                if attempt < MAX_ATTEMPTS:
                    pending.appendleft((job, attempt + 1))
                else:
                    yield job, f"Its process died {MAX_ATTEMPTS} times ({error})."
            else:
                yield job, f"A worker could not load the run: {reply.error}" if reply.error else reply.value
    finally:
        for worker in workers.values():
            worker.process.terminate()
        close_workers(workers.values(), _SHUTDOWN_TIMEOUT_SECONDS)


class _JobRunner:
    """The object that a worker process serves."""

    def __init__(self) -> None:
        # During a grace period, the run's lock would block a restarted comparison.
        exit_with_parent(poll_seconds=0.1, grace_seconds=0)

    def run_job(self, pickled_job: bytes) -> str | None:
        return pickle.loads(pickled_job).run()

    def close(self) -> None:
        """Do nothing: each run closes its own environments."""
