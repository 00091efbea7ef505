"""The `inspect` command and function."""

import json

import pytest
from data.dataset_samples import make_arrays, make_env, make_random_transitions

from hybridrl import Dataset, InputError, inspect, load_dataset
from hybridrl.cli.main import main


class TestInspect:
    SAMPLE = "x,action,reward,done\n1,0,1,0\n2,1,2,1\n3,0,5,0\n4,0,1,0\n"

    def test_json_output(self, write_file, capsys):
        assert main(["inspect", str(write_file(self.SAMPLE)), "--column", "obs=x", "--json"]) == 0
        expected = {"episodes": 2, "transitions": 3, "terminated": 1, "truncated": 1, "return_mean": 3}
        expected |= {"dropped_rows": 1, "problems": [], "action_coverage": {"counts": {"0": 2, "1": 1}}}
        assert json.loads(capsys.readouterr().out).items() >= expected.items()

    def test_text_output(self, write_file, capsys):
        assert (
            main(["inspect", str(write_file(self.SAMPLE)), "--column", "obs=x", "--env", "FrozenLake-v1"])
            == 0
        )
        output = capsys.readouterr().out
        assert "1 with no next observation" in output and "exactly 100 steps are truncated" in output
        assert "  3 ####" in output and "Problem: The dataset never takes these actions: 2, 3." in output

    def test_failure_to_build_the_stored_environment_is_a_problem(self, tmp_path):
        Dataset.from_transitions(*make_random_transitions(make_env(), (3,)), "CartPole-v1", {"no": 1}).save(
            tmp_path / "a.h5"
        )
        assert "Not compared with CartPole-v1" in inspect(tmp_path / "a.h5").problems[-1]

    def test_invalid_reward_shift_is_rejected(self):
        with pytest.raises(InputError, match="reward_shift must be an integer from -1 to 1"):
            load_dataset(make_arrays(3), columns={"reward_shift": "two"})
