"""JSON files: a list of rows, one row a line, one object of columns, or RLlib's sample batches."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hybridrl.data.io.formats import rllib
from hybridrl.data.io.formats.arrays import read_arrays
from hybridrl.data.io.formats.text_files import open_as_utf8, validate_line_count
from hybridrl.data.schema.column_mapping import ColumnOptions
from hybridrl.data.schema.raw_dataset import RawDataset

_MEMORY_PER_BYTE = 8  # A parsed number takes several times as much memory as its text.
_HEAD_LENGTH = 2**16
_TWO_OBJECT_LINES = re.compile(r"\s*\{.*\}[ \t]*\n\s*\{")


def read(path: Path, columns: ColumnOptions) -> RawDataset:
    with open_as_utf8(path, columns.encoding, _MEMORY_PER_BYTE) as text_path:
        with text_path.open(encoding="utf-8-sig") as file:
            head = file.read(_HEAD_LENGTH)
            file.seek(0)
            if re.search(r'"type":\s*"(Sample|MultiAgent)Batch"', head):
                return rllib.read_sample_batches((json.loads(line) for line in file if line.strip()), columns)
            is_document = ".json" in map(str.lower, path.suffixes[-2:])
            is_object = is_document and head.lstrip().startswith("{") and not _TWO_OBJECT_LINES.match(head)
            if is_object and (document := _parse_object(file.read().strip())) is not None:
                return replace(read_arrays(document, columns, np.asarray), layout="JSON arrays")
        if not is_document:
            validate_line_count(text_path)
        from hybridrl.data.io.formats import duckdb_tables

        return duckdb_tables.read_json(text_path, columns)


def _parse_object(text: str) -> dict[str, Any] | None:
    """Return the arrays of `text` if it is one object of columns, and otherwise None."""
    document, stop = json.JSONDecoder().raw_decode(text)
    if stop != len(text):
        return None
    for name, value in document.items():
        if isinstance(value, dict) and len(value) > 1 and all(map(str.isdecimal, value)):  # pandas' format.
            document[name] = list(value.values())
    return document
