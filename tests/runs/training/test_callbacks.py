import gymnasium as gym
import pytest

import hybridrl

LAKE, SETTINGS = "FrozenLake-v1", {"algo": "hyq", "horizon": 10, "episodes": 8}


class StopAfter(hybridrl.Callback):
    def __init__(self, iteration_count):
        self.iteration_count, self.online_steps = iteration_count, []

    def on_iteration(self, online_steps):
        self.online_steps.append(online_steps)
        if len(self.online_steps) == self.iteration_count:
            raise hybridrl.StopTraining

    def on_check(self, metrics, policy):
        return {"first_action": policy.act(0)}


def test_a_callback_stops_train_and_resume_with_a_tested_policy(tmp_path):
    run = hybridrl.train(
        LAKE, out=tmp_path, steps=50_000, settings=SETTINGS, callbacks=[callback := StopAfter(2)]
    )
    assert run.summary["online_steps"] == callback.online_steps[-1] <= 160 and run.summary["episodes"] >= 20
    assert all(row["first_action"] in range(4) for row in run.metrics)
    assert run.summary["stopped_by_callback"] and hybridrl.resume(tmp_path).metrics == run.metrics
    extended = hybridrl.resume(tmp_path, steps=50_000, callbacks=[callback := StopAfter(1)])
    assert run.summary["online_steps"] < extended.summary["online_steps"] == callback.online_steps[0]


def test_on_check_can_stop_a_run():
    def stop(metrics, policy):
        raise hybridrl.StopTraining

    assert [row["rounds"] for row in hybridrl.train(LAKE, settings=SETTINGS, on_check=stop).metrics] == [1]


def test_a_callback_ends_an_agents_block_and_is_called_by_retrain(tmp_path):
    env = gym.make(LAKE)
    spaces = env.observation_space, env.action_space
    with hybridrl.Agent(*spaces, out=tmp_path, settings=SETTINGS, callbacks=[StopAfter(3)]) as agent:
        for _ in range(10):
            agent.observe(0, agent.act(0), 1.0, 1, terminated=True)
            agent.update()
    assert agent.steps == 3 and (tmp_path / "summary.json").exists()
    run = hybridrl.retrain(tmp_path, hybridrl.collect(LAKE, steps=30), callbacks=[callback := StopAfter(1)])
    assert callback.online_steps == [run.summary["online_steps"]] and "first_action" in run.metrics[0]


def test_a_function_is_not_a_callback():
    with pytest.raises(hybridrl.InputError, match=r"instances of hybridrl\.Callback"):
        hybridrl.train(LAKE, callbacks=[print])


def test_an_unknown_method_or_a_text_metric_is_named():
    class OnStep(hybridrl.Callback):
        def on_step(self):
            pass

    with pytest.raises(hybridrl.InputError, match="defines on_step"):
        hybridrl.train(LAKE, callbacks=[OnStep()])
    with pytest.raises(hybridrl.InputError, match="returned label='x'"):
        hybridrl.train(LAKE, settings=SETTINGS, on_check=lambda *_: {"label": "x"})
