"""Run jobs on a Ray cluster. Input files and run directories are sent through its object store."""

import io
import pickle
import shutil
import tempfile
import zipfile
from collections.abc import Generator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hybridrl.comparisons.jobs import MAX_ATTEMPTS, Job, get_thread_limits
from hybridrl.core.pickling import pickle_with_closures
from hybridrl.runs.storage.report_file import read_summary
from hybridrl.runs.storage.run_directory import RunDirectory


def run_on_nodes(jobs: Sequence[Job], ray: Any) -> Generator[tuple[Job, str | None]]:
    """Yield each job as it ends, with its error message or None. Closing the generator cancels the rest."""
    task = ray.remote(_run_remote_job).options(
        num_cpus=1, max_retries=MAX_ATTEMPTS - 1, runtime_env={"env_vars": get_thread_limits(1)}
    )
    files = {file for job in jobs for file in job.input_files.values()}
    file_refs = {file: ray.put(file.read_bytes()) for file in files}
    pending = {
        task.remote(
            pickle_with_closures(job),
            _archive_directory(job.run_directory),
            **{name: file_refs[file] for name, file in job.input_files.items()},
        ): job
        for job in jobs
    }
    try:
        while pending:
            (result_ref,), _ = ray.wait(list(pending))
            job = pending.pop(result_ref)
            try:
                failure, archive = ray.get(result_ref)
            except ray.exceptions.RayTaskError as error:
                failure = f"A node could not load the run: {str(error).strip().splitlines()[-1]}"
            except ray.exceptions.RayError as error:
                failure = f"The Ray task failed. {type(error).__name__}: {str(error).strip().splitlines()[0]}"
            else:
                _extract_archive(archive, job.run_directory)
            yield job, failure
    finally:
        for result_ref in pending:
            ray.cancel(result_ref)


def _run_remote_job(
    pickled_job: bytes, archive: bytes | None, **file_contents: bytes
) -> tuple[str | None, bytes | None]:
    job: Job = pickle.loads(pickled_job)
    with tempfile.TemporaryDirectory(prefix="hybridrl-") as directory:
        copies = {name: Path(directory, name + file.suffix) for name, file in job.input_files.items()}
        for name, content in file_contents.items():
            copies[name].write_bytes(content)
        local_job = replace(job, run_directory=Path(directory, "run"), inputs=job.inputs | copies)
        _extract_archive(archive, local_job.run_directory)
        failure = local_job.run()
        _restore_input_paths(RunDirectory(local_job.run_directory), job.input_files)
        return failure, _archive_directory(local_job.run_directory)


def _restore_input_paths(directory: RunDirectory, files: dict[str, Path]) -> None:
    """Record the driver's paths of `files`, so that `resume` and `retrain` find them on that machine."""
    if not (directory.path / "run.json").exists():
        return
    metadata, paths = directory.read_metadata(), {name: str(file) for name, file in files.items()}
    if (data_path := paths.pop("data", None)) is not None:
        metadata["data"] |= {"sources": [data_path], "paths": [data_path]}
    metadata["settings"] |= paths
    directory.write_metadata(metadata)
    if "baseline" in paths and (summary := read_summary(directory.path)):
        directory.write_record(directory.summary_file, summary | {"baseline": paths["baseline"]})


def _archive_directory(directory: Path) -> bytes | None:
    if not directory.exists():
        return None
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", strict_timestamps=False) as archive:
        for file in directory.rglob("*"):
            archive.write(file, file.relative_to(directory))
    return buffer.getvalue()


def _extract_archive(archive: bytes | None, directory: Path) -> None:
    """Replace `directory` by a rename, so that it is never partly extracted."""
    if archive is None:
        return
    staging, backup = (directory.with_name(f".{directory.name}.{suffix}") for suffix in ("staging", "backup"))
    for stale in (staging, backup):
        shutil.rmtree(stale, ignore_errors=True)
    staging.mkdir()
    zipfile.ZipFile(io.BytesIO(archive)).extractall(staging)
    if directory.exists():
        directory.rename(backup)
    staging.rename(directory)
    shutil.rmtree(backup, ignore_errors=True)
