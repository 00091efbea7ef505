"""The mapping from column names to roles."""

import pandas as pd
import pytest
from data.dataset_samples import CSV, LINES, assert_transitions_equal, join_lines, make_env
from gymnasium import spaces

from hybridrl import InputError, load_dataset


class TestRoles:
    @pytest.mark.parametrize(
        "header",
        [
            "EpisodeId,State0,State1,Act,Rew,NextState0,NextState1,Terminal,Timeout",
            "traj,s1,s2,a,r,s_next1,s_next2,terminations,TimeLimit.truncated",
            "episode_index,obs[0],obs[1],actions,rewards,new_obs[0],new_obs[1],is_terminal,is_truncated",
        ],
    )
    def test_common_names_are_recognized(self, write_file, reference_dataset, header):
        assert_transitions_equal(
            load_dataset(write_file(join_lines(header, LINES)), make_env()), reference_dataset
        )

    def test_columns_are_sorted_numerically(self):
        frame = pd.DataFrame({f"obs_{i}": [i, i] for i in sorted(range(12), key=str)} | {"action": 0})
        assert load_dataset(frame).transitions().observations.tolist() == [list(range(12))]

    def test_unrecognized_names_suggest_a_working_override(self, write_file, reference_dataset):
        path = write_file(join_lines("episode,x,y,action,reward,next_x,next_y,terminated,truncated", LINES))
        with pytest.raises(InputError, match=r"columns are: episode, x, y, action.*--column obs=x,y$"):
            load_dataset(path)
        assert_transitions_equal(load_dataset(path, make_env(), columns={"obs": "x,Y"}), reference_dataset)

    @pytest.mark.parametrize(
        ("header", "message"),
        [
            ("obs_0,state_0,action", r"could be \[obs_0\] or \[state_0\].*--column obs=obs_0"),
            ("obs_0,obs_2,action", "skip or repeat"),
            ("obs,action,action", "Two columns are named 'action'"),
        ],
    )
    def test_ambiguous_names_are_rejected(self, write_file, header, message):
        with pytest.raises(InputError, match=message):
            load_dataset(write_file(f"{header}\n1,1,1\n1,1,1\n"))

    def test_misspelled_override_is_rejected(self, write_file):
        with pytest.raises(InputError, match="no column 'scor'"):
            load_dataset(write_file(CSV), columns={"reward": "scor"})
        with pytest.raises(InputError, match=r"No source has the columns of columns\['reward'\]"):
            load_dataset([write_file(CSV)] * 2, columns={"reward": "scor"})
        with pytest.raises(InputError, match="'price' of columns is not a role"):
            load_dataset(write_file(CSV), columns={"price": "reward"})

    def test_names_and_paths_are_not_interpreted_as_sql(self, tmp_path, write_file, reference_dataset, frame):
        sql_like_name = "x\"'); DROP TABLE dataset; --"
        frame = frame.rename(columns={"reward": sql_like_name})
        write_file("not this one", "it's a.csv")
        frame.to_csv(path := tmp_path / "it's [a].csv")
        for source in (frame, path):
            assert_transitions_equal(
                load_dataset(source, make_env(), columns={"reward": sql_like_name}), reference_dataset
            )

    def test_flat_columns_map_to_a_tuple_but_not_a_dict(self, write_file):
        path, parts = (
            write_file("obs_0,obs_1,action,done\n3,1,0,1\n"),
            [spaces.Discrete(5), spaces.Discrete(2)],
        )
        assert load_dataset(path, make_env(spaces.Tuple(parts))).transitions().observations == ([3], [1])
        env = make_env(spaces.Dict(a=parts[0], b=parts[1]))
        with pytest.raises(InputError, match=r"--column obs\.a="):
            load_dataset(path, env)
        named = load_dataset(path, env, columns={"obs.a": "obs_0", "obs.b": "obs_1"})
        assert named.transitions().observations == {"a": [3], "b": [1]}
