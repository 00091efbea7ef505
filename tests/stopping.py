"""Stop a run at a chosen snapshot, and compare two runs."""

import itertools
import json

import safetensors.numpy

from hybridrl.runs.training.run_context import RunContext

RESUMPTION_KEYS = ("seconds", "seconds_by_phase", "repeated_steps", "total_steps")


def compute_run_fingerprint(run):
    """Return all that a run produced, without the keys that a resumption changes."""
    records = [
        {key: record[key] for key in record if key not in RESUMPTION_KEYS}
        for record in (run.summary, *run.metrics)
    ]
    arrays = safetensors.numpy.load_file(run.folder / "policy.safetensors")
    stored_iterations = [
        json.loads(line)["rounds"] for line in (run.folder / "metrics.jsonl").read_text().splitlines()
    ]
    return records, stored_iterations, {name: array.tobytes() for name, array in arrays.items()}


def interrupt_after_snapshots(monkeypatch, count):
    update_snapshot, call_indices = RunContext.update_snapshot, itertools.count()

    def update_or_interrupt(self, take_snapshot):
        if next(call_indices) == count:
            raise KeyboardInterrupt
        update_snapshot(self, take_snapshot)

    monkeypatch.setattr(RunContext, "update_snapshot", update_or_interrupt)
