"""Every field of a learner's records in a released checkpoint is restored under its current name."""

import dataclasses
import json
import pkgutil
from pathlib import Path

import numpy as np
import pytest

from hybridrl.core.spaces import EnvSpaces
from hybridrl.runs.storage import serialization
from hybridrl.runs.storage.migrations import migrate_fields
from hybridrl.runs.storage.stored_types import LOCATIONS

pytestmark = pytest.mark.slow

CHECKPOINTS = Path(__file__).parents[2] / "released" / "checkpoints"
LEARNER_PACKAGES = ("hybridrl.algorithms.", "hybridrl.nets.", "hybridrl.data.buffers.")


def read_stored_records(directory, monkeypatch):
    """Return (tag, fields as stored) for each tagged record in the checkpoint of `directory`."""
    records = []

    def record_and_migrate(tag, fields):
        records.append((tag, dict(fields)))
        return migrate_fields(tag, fields)

    monkeypatch.setattr(serialization, "migrate_fields", record_and_migrate)
    spaces = EnvSpaces.from_json(json.loads((directory / "run.json").read_text())["task"])
    serialization.load(directory / "checkpoint" / "state.safetensors", spaces.observation)
    return records


@pytest.mark.parametrize("directory", sorted(CHECKPOINTS.iterdir()), ids=lambda path: path.name)
def test_every_stored_field_is_restored(directory, monkeypatch):
    records = read_stored_records(directory, monkeypatch)
    records = [(tag, fields) for tag, fields in records if LOCATIONS[tag].startswith(LEARNER_PACKAGES)]
    assert records
    for tag, stored in records:
        record = pkgutil.resolve_name(LOCATIONS[tag])(**migrate_fields(tag, dict(stored)))
        if isinstance(record, tuple):
            restored = list(record)
        else:
            fields = [
                field for field in dataclasses.fields(record) if not field.kw_only or field.name in stored
            ]
            restored = [getattr(record, field.name) for field in fields]
        # Renamed fields kept their order, so this comparison does not rely on the table of renames.
        for (name, value), restored_value in zip(stored.items(), restored[: len(stored)], strict=True):
            if (tag, name) != ("ppo-state", "trained"):  # The next test covers its upgrade.
                assert restored_value is value, (tag, name)


def test_ppo_loses_only_the_unused_output_of_its_head(monkeypatch):
    stored = dict(read_stored_records(CHECKPOINTS / "2-ppo", monkeypatch))["ppo-state"]
    upgraded = migrate_fields("ppo-state", dict(stored))

    def get_trees(train_state):
        weights, (_, (adam, _)), updates = train_state
        return [weights, adam.mu, adam.nu], (int(adam.count), updates)

    (old_trees, old_counts), (new_trees, new_counts) = map(
        get_trees, [stored["trained"], upgraded["train_state"]]
    )
    assert new_counts == old_counts
    for old, new in zip(old_trees, new_trees, strict=True):
        expected = {name: layer for name, layer in old.items() if name != "head"}
        expected["logits"] = {"weight": old["head"]["weight"][:, 1:], "bias": old["head"]["bias"][1:]}
        np.testing.assert_equal(new, expected)
    np.testing.assert_equal(get_trees(migrate_fields("ppo-state", upgraded)["train_state"])[0], new_trees)
