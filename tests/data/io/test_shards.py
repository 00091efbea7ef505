"""Datasets in several files, or appended to one."""

import json

import numpy as np
import pytest
from data.dataset_samples import (
    ALL_COLUMNS,
    CSV,
    HEADER,
    LINES,
    assert_transitions_equal,
    find_indices,
    join_lines,
    make_arrays,
    make_env,
    select_rows,
)
from data.layout_writers import make_frame

from hybridrl import InputError, load_dataset


class TestMultipleFiles:
    def test_files_with_equal_episode_ids_stay_separate(self, tmp_path, write_file):
        for name in ("logs/10.csv", "logs/9.csv"):
            write_file(CSV.replace("0.1,", name[5:-4] + ","), name)
        write_file("notes", "logs/README.txt")
        for source in (tmp_path / "logs", tmp_path / "logs/*.csv"):
            table = load_dataset(source, make_env()).table
            assert table.episode_ids.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
            assert table.next_row_indices.tolist() == [1, -1, 3, -1, 5, -1, 7, -1]
            assert table.rewards[[0, 4]].tolist() == [9, 10]

    def test_directory_reads_every_format_and_reports_the_other_files(self, tmp_path, write_file, frame):
        write_file(CSV, "logs/day1.csv")
        frame.to_feather(tmp_path / "logs/day2.feather")
        frame.to_json(tmp_path / "logs/day3.json", orient="records")
        for name in ("day4.sqlite", "day5.txt", "README.md", "_SUCCESS"):
            write_file("text", f"logs/{name}")
        dataset = load_dataset(tmp_path / "logs")
        first, second = dataset.problems
        assert (
            len(dataset) == 12
            and "day4.sqlite: '.sqlite' is not" in first
            and "day5.txt: No column" in second
        )
        assert "notes: README.md, _SUCCESS" in dataset.sources[0].resolved.report.rules[0]

    def test_episode_continues_in_the_next_file(self, tmp_path, write_file, reference_dataset):
        write_file(join_lines(HEADER, LINES[:3]), "parts/0.csv")
        write_file(join_lines(HEADER, LINES[3:]), "parts/1.csv")
        assert_transitions_equal(load_dataset(tmp_path / "parts", make_env()), reference_dataset)
        write_file(join_lines(HEADER, [LINES[3].replace("2.0", "")]), "parts/1.csv")
        with pytest.raises(InputError, match=r"1\.csv, row 2, column 'reward'"):
            load_dataset(tmp_path / "parts")

    def test_integer_and_float_sources_are_promoted(self):
        sources = [{"obs": [value], "action": [value], "done": [1]} for value in (1, 0.5)]
        assert load_dataset(sources).transitions().observations.tolist() == [1, 0.5]

    def test_sources_of_different_formats_are_merged(self, write_file, reference_dataset):
        named = write_file("x,y,action,reward,done,action_mask_0,action_mask_1\n8,9,0,1,1,1,0\n")
        rows = load_dataset(
            [reference_dataset, named, write_file(CSV, "b.csv")], make_env(), columns={"obs": "x,y"}
        ).transitions()
        assert rows.observations[3:6].tolist() == [[5, 6], [8, 9], [0.5, -1.25]]
        assert find_indices(~rows.action_masks[:, 1]) == [4]


class TestIncrementalRecording:
    SAMPLE = make_arrays(5, 3, 5, include=ALL_COLUMNS)

    def test_repeated_header_is_skipped(self, tmp_path):
        for _, episode in make_frame(self.SAMPLE).groupby("episode"):
            episode.to_csv(tmp_path / "log.csv", mode="a")
        assert_transitions_equal(
            load_dataset(tmp_path / "log.csv", make_env()), load_dataset(self.SAMPLE, make_env())
        )

    def test_json_object_of_columns(self, write_file):
        lists = json.dumps({name: values.tolist() for name, values in self.SAMPLE.items()} | {"seed": 1})
        for text in (lists, make_frame(self.SAMPLE).to_json()):
            assert_transitions_equal(
                load_dataset(write_file(text, "log.json"), make_env()), load_dataset(self.SAMPLE, make_env())
            )

    @pytest.mark.parametrize("evidence", ["episode", "step", "next_obs"])
    @pytest.mark.parametrize("suffix", ["csv", "npz"])
    def test_shards_that_split_episodes_are_merged(self, tmp_path, evidence, suffix):
        arrays = make_arrays(5, 3, 5, include=(evidence, "done"))
        for start in range(0, 13, 4):
            chunk, path = select_rows(arrays, slice(start, start + 4)), tmp_path / f"{start}.{suffix}"
            np.savez(path, **chunk) if suffix == "npz" else make_frame(chunk).to_csv(path)
        assert_transitions_equal(
            load_dataset(tmp_path, make_env(limit=5)), load_dataset(arrays, make_env(limit=5))
        )

    def test_files_of_one_unflagged_episode_are_reported_once(self, tmp_path):
        for length in (3, 4, 5):
            np.savez(tmp_path / f"{length}.npz", **make_arrays(length, include=()), crashed=[False])
        first, second = load_dataset(tmp_path, make_env()).problems
        assert "3.npz and 2 more: No column marks" in first and "all count as truncated" in second
