import pandas as pd
import pytest
from data.dataset_samples import CSV, make_env

from hybridrl import load_dataset


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes text or bytes to a new file, without newline translation."""

    def write_file(content, name="log.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture
def minari_root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    return tmp_path / "minari"


@pytest.fixture
def reference_dataset(write_file):
    return load_dataset(write_file(CSV, "clean.csv"), make_env())


@pytest.fixture
def frame(write_file):
    return pd.read_csv(write_file(CSV, "frame.csv"))
