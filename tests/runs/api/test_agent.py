import json
import signal

import gymnasium as gym
import numpy as np
import probes
import pytest

import hybridrl
from hybridrl.cli.main import main

pytestmark = pytest.mark.slow


def create_agent(env, *arguments, **options):
    return hybridrl.Agent(env.observation_space, env.action_space, *arguments, **options)


def run_episodes(agent, env, episodes):
    for episode in range(episodes):
        observation, info = env.reset(seed=episode)
        is_done = False
        while not is_done:
            action = agent.act(observation, info.get("action_mask"))
            next_observation, reward, terminated, truncated, info = env.step(action)
            agent.observe(
                observation, action, reward, next_observation, terminated, truncated, info.get("action_mask")
            )
            agent.update()
            observation, is_done = next_observation, terminated or truncated


def evaluate_mean_return(policy, probe):
    return hybridrl.evaluate(policy, probe, episodes=10)["return_mean"]


def make_continuous_probe():
    return probes.ContinuousActionWrapper(probes.delayed_reward())


def collect_suboptimal_dataset():
    return hybridrl.collect(probes.delayed_reward, lambda observation: 0, steps=100)


@pytest.mark.parametrize(
    ("probe", "options"),
    [
        (probes.delayed_reward, {}),
        (probes.masked, {}),
        (probes.shifted_actions, {}),
        (probes.delayed_reward, {"horizon": 2}),
        (probes.delayed_reward, {"algo": "ppo", "settings": {"round_steps": 128}}),
        (make_continuous_probe, {}),
    ],
)
def test_an_agent_learns_in_the_users_loop(probe, options):
    agent = create_agent(probe(), **options)
    run_episodes(agent, probe(), 1500 if probe is make_continuous_probe else 700)
    assert evaluate_mean_return(agent.policy, probe) == 1


@pytest.mark.parametrize("algo", ["deep-hyq", "cql"])
def test_an_agent_has_learned_from_its_dataset_before_it_acts(algo):
    agent = create_agent(
        probes.delayed_reward(),
        hybridrl.collect(probes.delayed_reward, steps=300),
        algo=algo,
        settings={"offline_updates": 256},
    )
    assert (agent.steps, evaluate_mean_return(agent.policy, probes.delayed_reward)) == (0, 1)


def test_a_closed_agent_resumes_bit_for_bit(tmp_path):
    env = probes.delayed_reward()
    uninterrupted = create_agent(env, collect_suboptimal_dataset())
    with create_agent(env, collect_suboptimal_dataset(), out=tmp_path) as first:
        for agent in (uninterrupted, first):
            for _ in range(64):  # Whole iterations, so that no update is pending at the close.
                agent.observe(0, 0, 0.5, 0, terminated=True)
                agent.update()
        with pytest.raises(hybridrl.InputError, match="Another process"):
            hybridrl.Agent.resume(tmp_path)
    assert json.loads((tmp_path / "summary.json").read_text())["return_mean"] is None
    assert "unverified" in (tmp_path / "report.html").read_text()
    with pytest.raises(hybridrl.InputError, match="closed"):
        first.update()
    with pytest.raises(hybridrl.InputError, match=r"Agent\.resume"):
        hybridrl.resume(tmp_path)
    with hybridrl.Agent.resume(tmp_path) as second:
        for agent in (uninterrupted, second):
            run_episodes(agent, env, 200)
    saved = hybridrl.load_policy(tmp_path).model
    assert second.steps == uninterrupted.steps
    assert np.array_equal(
        saved.weights["head"]["weight"], uninterrupted.policy.model.weights["head"]["weight"]
    )


@pytest.mark.parametrize(
    ("interrupt_loop", "error"),
    [(lambda: 1 / 0, ZeroDivisionError), (lambda: signal.raise_signal(signal.SIGTERM), SystemExit)],
)
def test_an_exception_in_the_users_loop_loses_no_step(interrupt_loop, error, tmp_path):
    with pytest.raises(error), create_agent(probes.delayed_reward(), out=tmp_path) as agent:
        run_episodes(agent, probes.delayed_reward(), 20)
        interrupt_loop()
    hybridrl.load_policy(tmp_path).act(0)
    with hybridrl.Agent.resume(tmp_path) as resumed:
        assert resumed.steps == agent.steps > 20


def test_an_agent_continues_a_trained_run_without_modifying_it(tmp_path):
    run = hybridrl.train(probes.delayed_reward, out=tmp_path / "sim", steps=600)
    before = {file: file.read_bytes() for file in run.folder.rglob("*.*") if file.name != ".lock"}
    with hybridrl.Agent.resume(run, out=tmp_path / "live") as agent:
        assert np.mean([agent.act(0) for _ in range(100)]) > 0.9  # No second random warm-up.
        run_episodes(agent, probes.delayed_reward(), 200)
    assert agent.close().metrics[0]["updates"] > run.metrics[-1]["updates"]
    assert {file: file.read_bytes() for file in before} == before
    assert hybridrl.evaluate(tmp_path / "live", probes.delayed_reward)["return_mean"] == 1


def test_nonconsecutive_steps_are_not_linked():
    agent = create_agent(gym.make("FrozenLake-v1"))
    for before, next_observation in [(0, 1), (1, 2), (8, 9)]:
        agent.observe(before, 2, 0, next_observation)
    replay = agent._trainer.plan.sources.replay
    assert (replay.table.next_row_indices[replay.rows()] >= 0).tolist() == [True, False, False]
    stepwise = create_agent(gym.make("FrozenLake-v1"), horizon=5)
    stepwise.observe(0, 2, 0, 1)
    with pytest.raises(hybridrl.InputError, match="End each episode"):
        stepwise.act(8)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ((np.zeros(4), 2, 0, np.zeros(4)), "action 2"),
        ((np.zeros(4), 0.5, 0, np.zeros(4)), "action 0.5"),
        ((np.zeros(4), 0, np.nan, np.zeros(4)), "finite number"),
        ((np.zeros(4), 0, None, np.zeros(4)), "finite number"),
        ((np.zeros(4), 0, 0, np.zeros(3)), "shape"),
        ((np.full(4, np.nan), 0, 0, np.zeros(4)), "NaN"),
    ],
)
def test_an_invalid_step_is_rejected_and_not_recorded(step, cause):
    agent = create_agent(gym.make("CartPole-v1"))
    with pytest.raises(hybridrl.InputError, match=cause):
        agent.observe(*step)
    assert agent.steps == 0


@pytest.mark.parametrize(
    "settings",
    [{}, {"horizon": 2}, {"algo": "cql", "offline_updates": 64}, {"algo": "hac", "horizon": 2, "steps": 1}],
    ids=str,
)
def test_retraining_learns_from_the_new_dataset(settings, tmp_path):
    probe = probes.delayed_reward
    first = hybridrl.train(
        probe, collect_suboptimal_dataset(), out=tmp_path / "first", settings={"steps": 0} | settings
    )
    batch = hybridrl.collect(probe, steps=1000)
    second = hybridrl.retrain(first, batch, out=tmp_path / "second")
    assert (evaluate_mean_return(second.policy, probe), second.summary["return_mean"]) == (1, None)
    assert second.metrics[-1]["updates"] > first.metrics[-1]["updates"]
    assert (
        evaluate_mean_return(hybridrl.retrain(second, collect_suboptimal_dataset()).policy, probe) == 1
    )  # The first batch is kept.


def test_retraining_through_the_command_needs_no_environment(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, seed in (("old.csv", 0), ("new.csv", 1)):
        hybridrl.collect("FrozenLake-v1", steps=500, seed=seed, out=name)
    hybridrl.train("FrozenLake-v1", "old.csv", horizon=20, steps=0, out="first")
    assert main(["retrain", "first", "--data", "new.csv", "--out", "second"]) == 0
    assert "unverified" in capsys.readouterr().out
    assert json.loads((tmp_path / "second" / "summary.json").read_text())["online_steps"] == 500


def test_retraining_rejects_a_learner_that_cannot_use_the_dataset(tmp_path):
    probe = probes.delayed_reward
    rows = vars(hybridrl.collect(probe, steps=100).transitions())
    columns = {name: rows[name] for name in list(rows)[:5]}
    shuffled = {name: values[np.random.default_rng(0).permutation(100)] for name, values in columns.items()}
    stepwise = hybridrl.train(probe, horizon=2, steps=200, out=tmp_path / "hyq")
    with pytest.raises(hybridrl.InputError, match="at which step"):
        hybridrl.retrain(stepwise, shuffled, out=tmp_path / "new")
    on_policy = hybridrl.train(probe, algo="trpo", steps=200, out=tmp_path / "trpo")
    with pytest.raises(hybridrl.InputError, match="only from its own rollouts"):
        hybridrl.retrain(on_policy, columns, out=tmp_path / "new")
    assert not (tmp_path / "new").exists()
