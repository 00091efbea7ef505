"""Each page's snippets run in order, in this process, in a directory with the datasets that they name."""

import ast
import logging
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from docs.manual import PAGES, ROOT, get_page_name, get_snippets, read_text

import hybridrl
from docs.reference import build_command_parser, get_experiment_config
from hybridrl.acting import policy_kinds
from hybridrl.algorithms import catalogue
from hybridrl.cli.main import main
from hybridrl.comparisons import comparison
from hybridrl.core.settings import build_config, get_setting_names, validate_setting_names
from hybridrl.experiments.catalogue import EXPERIMENTS
from hybridrl.runs.evaluation.evaluator import EvaluationConfig
from hybridrl.runs.training import plan

pytestmark = pytest.mark.slow

# Runs on the other pages are limited to BUDGETS.
FULL_BUDGET_PAGES = {"README.md", "docs/extending.md", "docs/stateful-policies.md"}
BUDGETS = {"steps": 128, "offline_updates": 16, "round_steps": 64, "episodes": 4, "episode_limit": 20}
BUDGETS |= {"check_episodes": 2, "test_episodes": 2, "gradient_steps": 2, "batch_size": 16}
PARSE_ONLY_PAGES = {"docs/benchmarks.md", "docs/atari.md"}  # Each of their snippets takes minutes.
TRAINING_EXPERIMENTS = {"lock", "continuous-lock", "montezuma"}  # These take a run's settings too.


def choose_acrobot_action(observation):
    return 2 if observation[5] > 0 else 0


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    for name, env, policy, steps in [
        ("logs.csv", "Acrobot-v1", {choose_acrobot_action: 0.5, "random": 0.5}, 4000),
        ("expert.csv", "Acrobot-v1", choose_acrobot_action, 500),
        ("week2.csv", "Acrobot-v1", choose_acrobot_action, 100),
        ("cartpole.h5", "CartPole-v1", "random", 500),
        ("pendulum.h5", "Pendulum-v1", "random", 400),
        ("lake.npz", "FrozenLake-v1", "random", 2000),
    ]:
        hybridrl.collect(env, policy, steps=steps, out=directory / name)
    return directory


@pytest.fixture
def working_directory(input_directory, tmp_path, monkeypatch):
    """Whatever the snippets import, register or export is undone afterwards."""
    shutil.copytree(input_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(catalogue, "_REGISTERED", {})
    monkeypatch.setattr(policy_kinds, "_registered_classes", {})
    monkeypatch.setattr(comparison, "run_in_processes", run_first_seed_in_process)
    level = logging.getLogger("hybridrl").level
    yield
    logging.getLogger("hybridrl").setLevel(level)
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)


def run_first_seed_in_process(jobs, process_count):
    """Run only seed 0, and copy its run directory for the other seeds."""
    for job in jobs:
        if job.settings["seed"]:
            shutil.copytree(job.run_directory.with_name("seed-0"), job.run_directory)
        yield job, job.run()


def configure_within_budgets(config_type, settings):
    """`configure`, with the settings that make a run long limited to BUDGETS."""
    values = vars(build_config(config_type, settings))
    limits = {key: limit for key, limit in BUDGETS.items() if key in values and values[key] != 0}
    return build_config(
        config_type, settings | {key: min(values[key] or limit, limit) for key, limit in limits.items()}
    )


def create_page_parameter(page):
    name = get_page_name(page)
    return pytest.param(page, id=name, marks=() if name in FULL_BUDGET_PAGES else pytest.mark.unoptimized)


@pytest.mark.parametrize("page", [create_page_parameter(page) for page in PAGES if get_snippets(page)])
def test_snippets(page, working_directory, monkeypatch):
    if get_page_name(page) not in FULL_BUDGET_PAGES:
        monkeypatch.setattr(plan, "build_config", configure_within_budgets)
    if "runs/acrobot" in (text := read_text(page)) and not re.search(r'out[ =]"?runs/acrobot', text):
        hybridrl.train("Acrobot-v1", "logs.csv", out="runs/acrobot")
    should_run = get_page_name(page) not in PARSE_ONLY_PAGES
    namespace = {"observation": [1, 0, 1, 0, 0.5, -0.5]}
    for language, line, code in get_snippets(page):
        if language == "python":
            run_python("\n" * line + code, page, namespace, should_run)
        elif language != "text":
            for command in re.split(r"\n|&&", code.replace("\\\n", " ")):
                run_shell(shlex.split(command, comments=True), monkeypatch, should_run)


def run_python(code, page, namespace, should_run):
    if file := re.match(r"\n*# (\w+\.py)\n", code):
        Path(file[1]).write_text(code, encoding="utf-8")
        return
    tree = ast.parse(code)
    if not should_run:
        tree.body = [line for line in tree.body if isinstance(line, ast.Import | ast.ImportFrom)]
    exec(compile(tree, page, "exec"), namespace)


def run_shell(words, monkeypatch, should_run):
    match words:
        case []:
            pass
        case ["export", assignment]:
            monkeypatch.setenv(*assignment.split("="))
        case ["taskset", "-c", _, *rest]:
            run_shell(rest, monkeypatch, should_run)
        case [assignment, *rest] if "=" in assignment:
            run_shell(rest, monkeypatch, should_run)
        case ["hybridrl", "reproduce", *rest]:
            validate_experiment(build_command_parser("reproduce").parse_args(rest))
        case ["hybridrl", name, *rest] if not should_run or "--ray" in rest:
            build_command_parser(name).parse_args(rest)
        case ["hybridrl", *rest]:
            assert main(rest) == 0, shlex.join(words)
        case ["make", target, *_]:
            assert re.search(rf"^{target}:", read_text(ROOT / "Makefile"), re.MULTILINE)
        case ["python", "-m", module, *_] if module.startswith("hybridrl"):
            assert (ROOT / "src" / f"{module.replace('.', '/')}.py").exists()
        case ["python", script, *_] if script.endswith(".py"):
            assert (ROOT / script).exists()
        case [program, *_]:  # These install things or start servers.
            assert Path(program).name in ("pip", "python", "ray"), f"Nothing checks: {shlex.join(words)}"


def validate_experiment(arguments):
    assert arguments.name in EXPERIMENTS
    config, settings = get_experiment_config(arguments.name), arguments.settings or {}
    training = (plan.RunConfig, EvaluationConfig) * (arguments.name in TRAINING_EXPERIMENTS)
    validate_setting_names(
        settings, [name for config_class in (config, *training) for name in get_setting_names(config_class)]
    )
    build_config(config, settings)


@pytest.mark.parametrize(
    ("command", "failure"),
    [
        ("hybridrl train --env Acrobot-v1 --set nonsense=1 --out runs/x", AssertionError),
        ("hybridrl reproduce nonsense --out runs/x", AssertionError),
        ("hybridrl reproduce lock --set dataset=nonsense --out runs/x", hybridrl.InputError),
        ("hybridrl compare --ray HOST:6379 --nonsense --out runs/x", SystemExit),
        ("python benchmarks/nonsense.py", AssertionError),
        ("make nonsense", AssertionError),
    ],
)
def test_a_stale_command_is_caught(command, failure, working_directory, monkeypatch):
    with pytest.raises(failure):
        run_shell(command.split(), monkeypatch, should_run=True)
