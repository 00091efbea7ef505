"""Historian files: clocks, categories, unreadable cells and encodings."""

import json

import numpy as np
import pandas as pd
import pytest
from data.dataset_samples import ALL_COLUMNS, CSV, assert_transitions_equal, make_arrays, make_env, omit
from data.layout_writers import make_frame

from hybridrl import InputError, inspect, load_dataset
from hybridrl.cli.main import main

OPTIONS = {"columns": {"obs": "T (°C),Mode", "action": "Power"}, "category": {"mode": ["IDLE", "it's on"]}}
MINUTES = [*range(8), *range(368, 376)]  # A gap of six hours, after midnight.


@pytest.fixture
def history():
    """The temperature is the row's minute."""
    times = pd.Timestamp("2026-11-02 23:55") + pd.to_timedelta(MINUTES, "min")
    return pd.DataFrame(
        {"Timestamp": times, "T (°C)": MINUTES, "Mode": ["IDLE", " It's On"] * 8, "Power": 0.5}
    )


def assert_steps_are_minutes(dataset, transition_count):
    rows = dataset.transitions()
    assert (rows.next_observations - rows.observations)[:, 0].tolist() == [1] * transition_count
    np.testing.assert_array_equal(rows.observations[:, 1], rows.observations[:, 0] % 2)
    assert (dataset.terminated, dataset.problems) == (0, [])


class TestClock:
    @pytest.mark.parametrize(
        "date_format",
        [
            None,
            "%Y-%m-%dT%H:%M:%SZ",
            "%d.%m.%Y %H:%M",
            "%m/%d/%y %I:%M %p",
            "%d-%b-%y %H:%M:%S",
            "%d %B %Y %H:%M",
        ],
    )
    def test_no_transition_crosses_a_gap(self, history, write_file, date_format):
        assert_steps_are_minutes(
            load_dataset(write_file(history.to_csv(date_format=date_format)), **OPTIONS), 14
        )

    def test_typed_sources(self, history, tmp_path):
        history.to_excel(tmp_path / "log.xlsx")
        for source in (history, history.to_dict("records"), history[::-1], tmp_path / "log.xlsx"):
            assert_steps_are_minutes(load_dataset(source, **OPTIONS), 14)

    def test_gap_within_an_episode_keeps_its_step_count(self):
        arrays = {name: np.delete(values, [3, 4], 0) for name, values in make_arrays(9, 9).items()}
        table = load_dataset(arrays | {"time": arrays["obs"][:, 1] / 10}, make_env(limit=9)).table
        assert (table.steps[:5].tolist(), table.terminations.any()) == ([0, 1, 5, 6, 7], False)

    @pytest.mark.parametrize("times", [np.arange(12) ** 2, ["soon"] * 12, np.zeros(3)])
    def test_irregular_or_unreadable_clock_is_ignored(self, times):
        assert len(load_dataset(make_arrays(12) | {"time": times})) == 12


class TestInvalidRows:
    def test_rows_are_dropped_counted_and_split_the_stream(self, history, write_file):
        history = history.astype({"T (°C)": object})
        history.loc[3, "T (°C)"], history.loc[11, "Mode"] = "Bad Input", "I/O Timeout"
        for source in (write_file(history.to_csv()), history, history.to_dict("records")):
            with pytest.raises(InputError, match=r"'Bad Input' is not a finite number.*--drop-invalid-rows"):
                load_dataset(source, **OPTIONS)
            dataset = load_dataset(source, **OPTIONS, drop_invalid_rows=True)
            assert_steps_are_minutes(dataset, 10)
            assert (dataset.dropped["an invalid cell"], dataset.truncated) == (2, 4)

    @pytest.mark.parametrize(
        ("column", "absent"),
        [
            (column, absent)
            for column in ("obs_1", "action", "reward", "done", "episode", "step", "row")
            for absent in ((), ("next_obs",), ("step", "next_obs"))
            if column not in absent
        ],
    )
    def test_only_valid_transitions_remain(self, write_file, column, absent):
        frame = make_frame(omit(make_arrays(6, 3, include=ALL_COLUMNS), *absent)).astype(str)
        frame.loc[2, "action" if column == "row" else column] = "?"
        text = frame.to_csv(index=False).replace(
            "?", "1,1" if column == "row" else "" if column == "episode" else "?"
        )
        inspection = inspect(write_file(text), drop_invalid_rows=True)
        rows, dataset = inspection.dataset.transitions(), inspection.dataset
        assert rows.steps.tolist() == [0, *[1] * (not absent), 3, 4, 5, 0, 1, 2]
        np.testing.assert_array_equal(
            (rows.next_observations - rows.observations)[~rows.terminations], [[0, 1]] * (len(rows) - 2)
        )
        assert (dataset.dropped["an invalid cell"], dataset.terminated) == (1, 2)
        assert inspection.return_statistics.returns.tolist() == [6]

    def test_blank_last_action_is_not_a_final_observation(self):
        dataset = load_dataset(make_arrays(4) | {"action": [0, 1, 0, None]}, drop_invalid_rows=True)
        assert dataset.dropped == {"no next observation": 1, "an invalid cell": 1}

    def test_invalid_final_observation(self):
        arrays = make_arrays(4) | {"obs": np.array([0, 1, 2, 3, np.nan])}
        assert load_dataset(arrays, drop_invalid_rows=True).transitions().next_observations.tolist() == [1, 2]


class TestOptions:
    @pytest.mark.parametrize("drop_invalid_rows", [False, True])
    def test_text_column_suggests_categories(self, write_file, drop_invalid_rows):
        with pytest.raises(InputError, match="--category action=left,right"):
            load_dataset(write_file("obs,action\n1,right\n2,left\n"), drop_invalid_rows=drop_invalid_rows)

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"category": {"action": "0"}}, "'1' is not one of its categories: 0"),
            ({"category": {"mode": "a,b"}}, "names 'mode', but no column"),
            ({"category": {"action": "a,a"}}, "must be distinct"),
            ({"encoding": "zip"}, "not a text encoding"),
            ({"encoding": "utf-32"}, "not utf-32 text.*--encoding"),
        ],
    )
    def test_invalid_options_are_rejected(self, write_file, options, message):
        with pytest.raises(InputError, match=message):
            load_dataset(write_file(CSV), **options)

    @pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
    @pytest.mark.parametrize("suffix", ["csv", "jsonl"])
    def test_encoding(self, history, write_file, encoding, suffix):
        text = (
            history.to_csv()
            if suffix == "csv"
            else history.to_json(orient="records", lines=True, force_ascii=False, date_format="iso")
        )
        path = write_file(text.encode(encoding), f"log.{suffix}")
        assert_transitions_equal(
            load_dataset(path, **OPTIONS, encoding=encoding), load_dataset(history, **OPTIONS)
        )
        with pytest.raises(InputError, match="--encoding"):
            load_dataset(path, **OPTIONS)

    def test_inspect_takes_the_flags_and_a_reward_function(self, write_file, capsys, monkeypatch):
        monkeypatch.syspath_prepend(
            write_file("def reward(o, a, n): return 10 * a", "scaled_action.py").parent
        )
        path = write_file("obs,action,done\n?,früh,1\n1,spät,0\n2,früh,0\n3,spät,1\n".encode("cp1252"))
        flags = "--category action=früh,spät --drop-invalid-rows --encoding cp1252 --json"
        assert main(["inspect", str(path), *flags.split(), "--reward", "scaled_action:reward"]) == 0
        expected = {"transitions": 3, "return_mean": 20, "dropped_rows": 1, "problems": []}
        assert json.loads(capsys.readouterr().out).items() >= expected.items()
