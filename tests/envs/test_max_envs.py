import pytest
from instrumented_envs import OpenFileEnv

import hybridrl

pytestmark = pytest.mark.slow

SETTINGS = {"oracle": "linear", "horizon": 5, "steps": 200, "test_episodes": 20}


def get_peak_open_count(directory):
    assert not list(directory.glob("*.open"))
    return max(int(path.read_text()) for path in directory.glob("*.count"))


@pytest.mark.parametrize(("max_envs", "workers"), [(1, 0), (2, 0), (3, 0), (2, 3)])
def test_max_envs_limits_the_open_instances_of_all_processes(max_envs, workers, tmp_path):
    (directory := tmp_path / "instances").mkdir()
    arguments = {"env_args": {"directory": str(directory)}, "workers": workers}
    dataset = hybridrl.collect("CartPole-v1", steps=100)
    run = hybridrl.train(
        OpenFileEnv,
        dataset,
        max_envs=max_envs,
        baseline="random",
        out=tmp_path / "run",
        settings=SETTINGS,
        **arguments,
    )
    assert get_peak_open_count(directory) == max_envs
    assert hybridrl.resume(run, OpenFileEnv, steps=400, **arguments).summary["online_steps"] > 200
    assert get_peak_open_count(directory) == max_envs


def test_workers_need_more_than_one_instance():
    with pytest.raises(hybridrl.InputError, match=r"workers=2 needs several instances.*max_envs"):
        hybridrl.train("CartPole-v1", max_envs=1, workers=2, settings=SETTINGS)
