"""A Python list with one dict for each step."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.data.io.formats.arrays import flatten_tree, read_arrays
from hybridrl.data.schema.column_mapping import ColumnOptions, assign_roles
from hybridrl.data.schema.raw_dataset import RawDataset


def is_row_list(items: Sequence[Any], columns: ColumnOptions) -> bool:
    """Distinguish a list of rows from a list of datasets, each of which may be a dict of arrays."""
    if not items or not all(isinstance(item, Mapping) for item in (items[0], items[-1])):
        return False
    cells = dict(flatten_tree(items[0]))
    try:
        roles = assign_roles(list(cells), columns)
    except InputError:
        return any(map(np.isscalar, cells.values()))
    values = {key: cells[names[0]] for key, names in roles.items() if key not in ("env", "time")}
    if any(getattr(value, "ndim", None) == 0 or np.isscalar(value) for value in values.values()):
        return True
    observation = next(value for key, value in values.items() if key.startswith("obs"))
    return len(items) > 1 and len(observation) - len(values["action"]) not in (0, 1)


def read(rows: Sequence[Mapping[str, Any]], columns: ColumnOptions) -> RawDataset:
    keys = dict.fromkeys(key for row in rows for key in row)
    cells = {key: [row.get(key) for row in rows] for key in keys}
    raw = read_arrays(cells, columns, np.asarray)
    return replace(raw, layout="list of rows")
