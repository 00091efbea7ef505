"""Writing of a flat table of transitions as Parquet or CSV."""

import itertools
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from hybridrl.core.errors import InputError
from hybridrl.core.spaces import select
from hybridrl.core.transitions import ObservationStore
from hybridrl.data.arrays.allocation import iter_blocks
from hybridrl.data.schema.raw_dataset import FORMAT_VERSION, HEADER_KEY, DatasetHeader

_MAX_SCALAR_COLUMNS = 256  # A part with more entries, such as an image, is written as one list column.
_MAX_ROW_BYTES = 1_200_000  # On average, with a margin below the reader's limit of 2 MB per row.
_MAX_CELL_BYTES = 700_000
_COLUMNS = {
    "episode_ids": "episode",
    "steps": "step",
    "observations": "obs",
    "actions": "action",
    "rewards": "reward",
    "next_observations": "next_obs",
    "terminations": "terminated",
    "truncations": "truncated",
    "action_masks": "action_mask",
    "next_action_masks": "next_action_mask",
}


def write(path: Path, arrays: dict[str, ObservationStore], header: DatasetHeader) -> None:
    is_csv = path.suffix.lower() == ".csv"
    widest = max(arrays.values(), key=lambda store: np.prod(store.shape))
    tables = (_build_arrow_table(select(arrays, block), is_csv) for block in iter_blocks(widest))
    first_table = next(tables)
    if len(set(first_table.column_names)) < first_table.num_columns:
        raise InputError("Two parts of the observation would share a column name. Save as .npz or .h5.")
    if is_csv and header.recorded_episodes:
        first_table = _embed_header(first_table, header)
    schema = first_table.schema.with_metadata({HEADER_KEY: header.to_json_text()})
    with (pyarrow.csv.CSVWriter if is_csv else pyarrow.parquet.ParquetWriter)(str(path), schema) as writer:
        for table in itertools.chain([first_table], tables):
            writer.write_table(table.cast(schema))


def _embed_header(first_table: pa.Table, header: DatasetHeader) -> pa.Table:
    """Replace the version in the first row by the episode metadata of `header`, if that fits in a cell."""
    if (
        len(text := DatasetHeader(recorded_episodes=header.recorded_episodes).to_json_text())
        > _MAX_CELL_BYTES
    ):
        return first_table
    cells = pa.array([text, *[str(FORMAT_VERSION)] * (len(first_table) - 1)])
    return first_table.set_column(first_table.num_columns - 1, HEADER_KEY, cells)


def _build_arrow_table(batch: dict[str, np.ndarray], is_csv: bool) -> pa.Table:
    columns = []
    for field, column in _COLUMNS.items():
        for key in (key for key in batch if key.partition(".")[0] == field):
            name, values = column + key.removeprefix(field), batch[key]
            entries = values.reshape(len(values), -1)
            if values.ndim == 1 and name not in ("obs", "next_obs"):
                columns.append((name, pa.array(values)))
            elif entries.shape[1] <= _MAX_SCALAR_COLUMNS:
                columns += [(f"{name}_{index}", pa.array(entry)) for index, entry in enumerate(entries.T)]
            elif is_csv:
                columns.append((name, pa.array([str(row) for row in entries.tolist()])))
            else:
                columns.append((name, pa.FixedSizeListArray.from_arrays(entries.ravel(), entries.shape[1])))
    if is_csv and sum(values.nbytes for _, values in columns) > _MAX_ROW_BYTES * len(batch["actions"]):
        raise InputError("These rows are too long to be read back from CSV. Save as .npz, .h5 or .parquet.")
    if is_csv:  # CSV has no metadata, so the version is a column.
        columns.append((HEADER_KEY, pa.array(np.full(len(batch["actions"]), FORMAT_VERSION))))
    return pa.table([values for _, values in columns], names=[name for name, _ in columns])
