"""Each command as a process, and as its Python function in a process that has run it before."""

import functools
import json
import shutil

import gymnasium
import numpy as np

import hybridrl
from hybridrl.experiments import lock

from . import datasets
from .networks import estimate_action_seconds, estimate_compute_seconds
from .oracles import LatentWork
from .tasks import DRIFT
from .timing import Case, Timing, create_path, measure_seconds, measure_startup, run_command

_BASE_STEPS = 1000
_BASE = ("argparse", "numpy", "gymnasium")
_LEARNING = (*_BASE, "jax")
_FLAGS = {"settings": "--set"}


def _create_case(name, size, arguments, floor, libraries):
    """`arguments` gives the positional ones and the named ones, with new paths each time."""

    def call():
        positional, keywords = arguments()
        return getattr(hybridrl, name)(*positional, **keywords)

    def command():
        words, keywords = arguments()
        for key, value in keywords.items():
            for item in [f"{k}={v}" for k, v in value.items()] if isinstance(value, dict) else [value]:
                words = [*words, _FLAGS.get(key, f"--{key}"), item]
        return run_command(name, *words)

    def run_fastest_of_two():  # The first may have to compile.
        return min(command(), command(), key=lambda timing: timing.seconds)

    return Case(size, call, floor, command=run_fastest_of_two, libraries=libraries)


def _read_json(path):
    return json.loads(path.read_text())


def _get_dataset_path(scale):
    return datasets.write_npz(DRIFT, datasets.BASE_ROWS * scale)


def _measure_reading(*paths):
    return measure_seconds(lambda: [datasets.read_npz(path) for path in paths])


def _estimate_training(directory, earlier=None):
    """Stepping and arithmetic, including evaluation, minus what the `earlier` run had done."""
    summary, settings = _read_json(directory / "summary.json"), _read_json(directory / "run.json")["settings"]
    steps = summary["total_steps"]
    floor = steps * datasets.measure_step_seconds(DRIFT)
    floor += estimate_compute_seconds(summary["algo"], settings, summary["learner"]["updates"], steps)
    return floor - (_estimate_training(earlier) if earlier else 0)


@functools.cache
def _get_trained_run(scale):
    return hybridrl.train(DRIFT, _get_dataset_path(scale), steps=_BASE_STEPS * scale, out=create_path())


def train(scale):
    keywords = {"env": DRIFT, "data": _get_dataset_path(scale), "steps": _BASE_STEPS * scale}
    return _create_case(
        "train",
        f"{keywords['steps']:,} steps",
        lambda: ([], keywords | {"out": create_path()}),
        lambda run: _measure_reading(_get_dataset_path(scale)) + _estimate_training(run.folder),
        _LEARNING,
    )


def resume(scale):
    directory, keywords = _get_trained_run(scale).folder, {"env": DRIFT, "steps": 2 * _BASE_STEPS * scale}
    return _create_case(
        "resume",
        f"{_BASE_STEPS * scale:,} more steps",
        lambda: ([shutil.copytree(directory, create_path())], keywords),
        lambda run: _measure_reading(_get_dataset_path(scale)) + _estimate_training(run.folder, directory),
        _LEARNING,
    )


def retrain(scale):
    earlier, batch = _get_trained_run(scale), datasets.write_npz(DRIFT, _BASE_STEPS * scale)

    def floor(run):
        updates = run.summary["learner"]["updates"] - earlier.summary["learner"]["updates"]
        settings = _read_json(run.folder / "run.json")["settings"]
        return _measure_reading(_get_dataset_path(scale), batch) + estimate_compute_seconds(
            "deep-hyq", settings, updates, 0
        )

    return _create_case(
        "retrain",
        f"{_BASE_STEPS * scale:,} new rows",
        lambda: ([earlier.folder], {"data": batch, "out": create_path()}),
        floor,
        _LEARNING,
    )


def evaluate(scale):
    run, episodes = _get_trained_run(1), 100 * scale
    steps = episodes * run.summary["test_steps"] / run.summary["episodes"]
    acting = estimate_action_seconds(_read_json(run.folder / "run.json")["settings"])
    return _create_case(
        "evaluate",
        f"{episodes:,} episodes",
        lambda: ([run.folder], {"env": DRIFT, "episodes": episodes}),
        lambda _: steps * (datasets.measure_step_seconds(DRIFT) + acting),
        _BASE,
    )


def inspect(scale):
    return _create_case(
        "inspect",
        f"{datasets.BASE_ROWS * scale:,} rows",
        lambda: ([_get_dataset_path(scale)], {"env": DRIFT}),
        lambda _: _measure_reading(_get_dataset_path(scale)),
        _BASE,
    )


def collect(scale):
    keywords = {"env": DRIFT, "policy": "random", "steps": 5000 * scale}

    def floor(dataset):
        arrays = datasets.generate_arrays(DRIFT, len(dataset))
        return len(dataset) * datasets.measure_step_seconds(DRIFT) + measure_seconds(
            lambda: np.savez(create_path(".npz"), **arrays)
        )

    return _create_case(
        "collect",
        f"{keywords['steps']:,} steps",
        lambda: ([], keywords | {"out": create_path(".npz")}),
        floor,
        _BASE,
    )


def compare(scale):
    keywords = {
        "env": DRIFT,
        "data": _get_dataset_path(scale),
        "algo": "deep-hyq,dqn",
        "seeds": 1,
        "steps": 500 * scale,
    }

    def floor(comparison):
        runs = sum(_estimate_training(file.parent) for file in comparison.folder.glob("**/summary.json"))
        return (
            _measure_reading(_get_dataset_path(scale)) + runs + measure_startup(_LEARNING)
        )  # Its runs need a process of their own.

    size = f"2 runs of {keywords['steps']:,} steps"
    return _create_case(
        "compare", size, lambda: ([], keywords | {"out": create_path(), "jobs": 1}), floor, _BASE
    )


def report(scale):
    directory = shutil.copytree(_get_trained_run(1).folder, create_path())
    evaluations = [json.loads(line) for line in (directory / "metrics.jsonl").read_text().splitlines()]
    evaluations = [
        evaluations[index % len(evaluations)] | {"online_steps": 250 * index} for index in range(30 * scale)
    ]
    (directory / "metrics.jsonl").write_text(
        "".join(f"{json.dumps(evaluation)}\n" for evaluation in evaluations)
    )

    def floor(page):
        def read_and_write(content):
            _read_json(directory / "run.json"), _read_json(directory / "summary.json")
            list(map(json.loads, (directory / "metrics.jsonl").read_text().splitlines()))
            create_path().write_bytes(content)

        return measure_seconds(functools.partial(read_and_write, page.read_bytes()))

    return _create_case(
        "report", f"{len(evaluations):,} evaluations", lambda: ([directory], {}), floor, ("argparse", "json")
    )


def export(scale):
    width = round(64 * scale**0.5)
    settings = {"hidden": [width, width], "offline_updates": 0, "check_episodes": 1, "test_episodes": 1}
    directory = hybridrl.train(
        DRIFT, _get_dataset_path(1), steps=0, out=create_path(), settings=settings
    ).folder

    def floor(file):
        """The export is checked in ONNX Runtime before it is written."""
        import onnxruntime

        options, rows = onnxruntime.SessionOptions(), datasets.generate_arrays(DRIFT, 256)["observations"]
        options.log_severity_level, options.intra_op_num_threads = 3, 1

        def read_check_and_write():
            (directory / "policy.safetensors").read_bytes()
            onnxruntime.InferenceSession(model := file.read_bytes(), options).run(None, {"observation": rows})
            create_path().write_bytes(model)

        return measure_seconds(read_check_and_write)

    libraries = ("argparse", "numpy", "onnx", "onnxruntime")
    return _create_case(
        "export",
        f"{width} x {width}",
        lambda: ([directory], {"onnx": create_path(".onnx")}),
        floor,
        libraries,
    )


def reproduce(scale):
    """The one row whose task was tuned on, as every reproduction's is."""
    settings = {"horizon": 10, "tuples": 2000 * scale}

    def floor(result):
        run, latent = result
        envs = gymnasium.make_vec(lock.ENV_ID, 1000, horizon=settings["horizon"])
        envs.reset(seed=0)
        actions = envs.action_space.sample()
        steps = 10 * settings["tuples"] + run.summary["total_steps"]
        return (
            steps * measure_seconds(lambda: [envs.step(actions) for _ in range(11)]) / 10_000 + latent.floor()
        )

    def counted():
        with LatentWork().count_calls() as latent:
            return case.call(), latent

    size = f"lock, {10 * settings['tuples']:,} rows"
    libraries = (*_BASE, "scipy.optimize")
    case = _create_case(
        "reproduce", size, lambda: (["lock"], {"out": create_path(), "settings": settings}), floor, libraries
    )
    return case._replace(call=counted)


def usage(scale):
    def command() -> Timing:
        return min((run_command("--help") for _ in range(2)), key=lambda timing: timing.seconds)

    return Case("", None, None, command=command, libraries=("argparse",))


_FUNCTIONS = (train, resume, retrain, evaluate, inspect, collect, compare, report, export, reproduce)
COMMANDS = {function.__name__: function for function in _FUNCTIONS} | {"--help": usage}
