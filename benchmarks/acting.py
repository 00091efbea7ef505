"""The time of one `policy.act` for default vector policies, with ONNX Runtime on the same policy beside it.

python benchmarks/acting.py
"""

import statistics
import tempfile
from pathlib import Path

import onnxruntime
from measuring import print_headings, print_row, time_call

import hybridrl

TASKS = ("CartPole-v1", "Acrobot-v1", "Pendulum-v1", "MountainCarContinuous-v0")
REPEATS = 15


def measure_microseconds(act, observations):
    """The median, over passes through the observations, of the CPU time of one call."""

    def run_pass():
        for observation in observations:
            act(observation)

    return statistics.median(time_call(run_pass)[0] for _ in range(REPEATS)) / len(observations) * 1e6


def measure_task(env, directory):
    dataset = hybridrl.collect(env, steps=1000)
    hybridrl.train(env, dataset, steps=0, out=directory, settings={"check_episodes": 2, "test_episodes": 2})
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(
        hybridrl.export(directory, onnx=directory / "policy.onnx"), options
    )
    observations = list(dataset.transitions().observations)
    return (
        measure_microseconds(hybridrl.load_policy(directory).act, observations),
        measure_microseconds(
            lambda observation: session.run(None, {"observation": observation[None]}), observations
        ),
    )


if __name__ == "__main__":
    print_headings("Task", "`policy.act`", "ONNX Runtime")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for env in TASKS:
            print_row(
                env, *(f"{duration:.0f} µs" for duration in measure_task(env, Path(temporary_directory, env)))
            )
