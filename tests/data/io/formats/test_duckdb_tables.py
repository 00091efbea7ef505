"""Delimited text, JSON Lines and other tables, in the variants that users save."""

import gzip
import json
import re

import numpy as np
import polars as pl
import pytest
from data.dataset_samples import (
    CSV,
    HEADER,
    LINES,
    assert_transitions_equal,
    find_indices,
    join_lines,
    make_env,
)
from gymnasium import spaces

from hybridrl import InputError, load_dataset


def format_flags(true, false):
    return join_lines(HEADER, [line[:-3] + line[-3:].translate({48: false, 49: true}) for line in LINES])


CSV_VARIANTS = {
    "semicolons and decimal commas": CSV.replace(",", ";").replace(".", ","),
    "quoted decimal commas": re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', CSV),
    "thousands marks": CSV.replace("1234.5", '"1,234.5"'),
    "european thousands marks": CSV.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
    "tabs": CSV.replace(",", "\t"),
    "quoted cells and tabs": re.sub(r"[^,\n]+", r'"\g<0>"', CSV).replace(",", "\t"),
    "spaces": CSV.replace(",", " "),
    "aligned columns": "Run 7, second try\n# "
    + re.sub(r"([^,\n]+),?", lambda match: f"{match[1]:>12}", CSV).lstrip(),
    "spaces and decimal commas": CSV.replace(",", "  ").replace(".", ",").replace("\n", " \r\n"),
    "byte-order mark": "\ufeff" + CSV,
    "crlf": CSV.replace("\n", "\r\n"),
    "mixed line ends": CSV.replace("\n", "\r\n", 2),
    "upper-case header": join_lines(HEADER.upper(), LINES),
    "truth values": format_flags("TRUE", "False"),
    "flags as floats": format_flags("1.0", "0.0"),
    "title row": "Run 7, second try\n\n" + CSV,
    "spreadsheet title row": "Run 7,,,,,,,,\n,,,,,,,,\n" + CSV,
    "blank rows": CSV.replace("\n1,3", "\n\n,,,,,,,,\n  \n1,3") + "\n\n",
    "pandas index": join_lines("," + HEADER, [f"{index},{line}" for index, line in enumerate(LINES)]),
    "spaces after commas": CSV.replace(",", ", "),
    "trailing commas": CSV.replace("\n", ",\n"),
    "numpy header": "# " + CSV,
    "typeset minus": CSV.replace(",-", ",−"),
    "notes that span lines": join_lines(HEADER + ",note", [line + ',"a,\n""b"""' for line in LINES]),
    "named episodes": CSV.replace("\n0,", "\n1_23,").replace("\n1,", "\n12_3,"),
    "episodes as floats": CSV.replace("\n1,3", "\n1.0,3"),
}


def test_reference_table_values(reference_dataset):
    rows = reference_dataset.transitions()
    np.testing.assert_array_equal(
        rows.observations, np.float32([[0.5, -1.25], [1.5, 2e-5], [3.125, 4], [5, 6]])
    )
    assert rows.next_observations[[1, 3]].tolist() == [[2.5, 0], [7, 8]]
    assert (rows.actions.tolist(), find_indices(rows.terminations), find_indices(rows.truncations)) == (
        [1, 0, 1, 1],
        [1],
        [3],
    )
    assert reference_dataset.episode_returns.tolist() == [1234.6, 1]


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_give_equal_transitions(write_file, reference_dataset, variant):
    assert_transitions_equal(load_dataset(write_file(CSV_VARIANTS[variant]), make_env()), reference_dataset)


@pytest.mark.parametrize("ids", [("007", "7"), ("0x10", "16"), ("a", "-3")])
def test_episode_ids_that_parse_to_one_number_stay_distinct(write_file, ids):
    path = write_file(
        join_lines("episode,obs,action", [f"{episode},0,0" for episode in np.repeat(ids, [2, 3])])
    )
    assert sorted(load_dataset(path).episode_lengths) == [2, 3]


@pytest.mark.parametrize("forbidden", ["-inf", "-1e9"])
def test_additive_action_masks(write_file, forbidden):
    header = "obs,action,done,action_mask_0,action_mask_1,next_action_mask"
    rows = load_dataset(write_file(join_lines(header, [f'0,1,1,{forbidden},0,"[0, 0]"']))).transitions()
    assert rows.action_masks.tolist() == [[False, True]]
    rows = load_dataset(
        write_file(join_lines(header + ",next_obs", [f'0,1,0,0,0,"[0, {forbidden}]",1']))
    ).transitions()
    assert (rows.action_masks.tolist(), rows.next_action_masks.tolist()) == ([[True, True]], [[True, False]])


def test_large_episode_ids_stay_distinct(write_file):
    rows = [f"{2**60 + episode},0,0,1" for episode in range(2)]
    table = load_dataset(write_file(join_lines("Title\n,,,\nepisode,obs,action,terminated", rows))).table
    assert table.episode_ids.tolist() == [2**60, 2**60 + 1]


def test_all_table_formats_give_equal_transitions(tmp_path, write_file, reference_dataset, frame):
    frame.to_parquet(tmp_path / "log.parquet")
    frame.to_json(tmp_path / "log.jsonl.gz", orient="records", lines=True)
    tsv = write_file(gzip.compress(CSV.replace(",", "\t").encode()), "LOG.TSV.GZ")
    files = [tmp_path / "log.parquet", tmp_path / "log.jsonl.gz", tsv]
    for source in (*files, frame, frame.set_index("episode"), pl.read_csv(tmp_path / "frame.csv")):
        assert_transitions_equal(load_dataset(source, make_env()), reference_dataset)


@pytest.mark.parametrize("cell", [list, np.array, tuple, lambda pair: list(map(np.float64, pair))])
def test_list_cells_are_parsed(tmp_path, reference_dataset, frame, cell):
    for old, new in (("obs", "observation"), ("next_obs", "next_observation")):
        frame[new] = [cell(pair) for pair in zip(frame.pop(f"{old}_0"), frame.pop(f"{old}_1"), strict=True)]
    frame.to_csv(tmp_path / "log.csv")
    frame.to_parquet(tmp_path / "log.parquet")
    for source in (frame, tmp_path / "log.csv", tmp_path / "log.parquet"):
        assert_transitions_equal(load_dataset(source, make_env()), reference_dataset)


@pytest.mark.slow
def test_nested_json_observations_and_late_floats(write_file):
    rows = [{"obs": {"at": [[0, 1], [2, 3]], "key_1": 0}, "action": 0, "reward": 1, "done": False}] * 25_000
    rows.append(rows[0] | {"reward": 0.5, "done": 1})
    env = make_env(spaces.Dict(at=spaces.Box(0, 9, (2, 2)), key_1=spaces.Discrete(2)))
    actual = load_dataset(write_file("\n".join(map(json.dumps, rows)), "log.jsonl"), env).transitions()
    assert actual.observations["at"][-1].tolist() == [[0, 1], [2, 3]]
    assert (actual.observations["key_1"].shape, actual.rewards[-1], actual.terminations[-1]) == (
        (25_001,),
        0.5,
        True,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV.replace("3.125", ""), "log.csv: In row 4, column 'obs_0': the value is blank"),
        (CSV.replace("3.125", "3 m"), "row 4, column 'obs_0': '3 m' is not a finite number"),
        (CSV.replace("\n1,5", "\n,5"), "row 5, column 'episode': the value is blank"),
        (CSV.replace("0.0,1,0", "0.0,2,0"), "row 3, column 'terminated': found 2"),
        (CSV.replace("3.125", '"3,5"'), "'3,5' has a decimal comma.*'0.5' has a point"),
        (CSV.replace("3.125", "3,125"), "Row 4 has more cells than the header"),
        (CSV.replace("3.125,", ""), "Row 4 has fewer cells than the header"),
        ('obs,action\n"1,234",0\n2,1\n', "row 2, column 'obs': '1,234' could have decimals or thousands"),
        (
            'obs,action\n"[1, 2]",0\n"[1]",1\n',
            "row 3, column 'obs'.* has 1 values, but the rows above have 2",
        ),
        ('obs,action\n"[1 ... 2]",0\n', "not a list of finite numbers"),
        (
            "obs,action,note\n" + "1,0,a\n" * 3000 + '2,0,"b\n3,0,c\n',
            "Row 3002 has a quote that is not closed",
        ),
    ],
    ids=lambda text: text[-30:],
)
def test_error_locates_an_invalid_cell(write_file, text, message):
    with pytest.raises(InputError, match=message):
        load_dataset(write_file(text))
