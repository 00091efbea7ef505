"""A write is complete or absent."""

import pytest

from hybridrl import InputError
from hybridrl.core.output_files import create_atomically, write_atomically


def test_a_failed_write_keeps_the_old_content_and_leaves_no_temporary_file(tmp_path):
    write_atomically(tmp_path / "file", b"old")
    with pytest.raises(TypeError):
        write_atomically(tmp_path / "file", None)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_new_file_does_not_replace_one_that_appeared_during_the_write(tmp_path):
    with (
        pytest.raises(InputError, match="already exists"),
        create_atomically(tmp_path / "file") as temporary_path,
    ):
        temporary_path.write_bytes(b"second")
        (tmp_path / "file").write_bytes(b"first")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"first"]
