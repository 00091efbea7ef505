"""What a report costs, and how often its verdict is wrong.

python benchmarks/report.py time RUN_DIRECTORY
python benchmarks/report.py verdicts
"""

import statistics
import sys
import tempfile

from measuring import print_headings, print_row, run_child

# A new process that has loaded what a run has loaded by its end, and has not written a report.
TIMED_SCRIPT = """
import sys, time
import hybridrl.runs.storage.run_directory, numpy.random
started = time.process_time()
hybridrl.report(sys.argv[1], sys.argv[2])
print(time.process_time() - started)
"""


def time_report(directory):
    with tempfile.TemporaryDirectory() as temporary_directory:
        command = [sys.executable, "-c", TIMED_SCRIPT, directory, f"{temporary_directory}/report.html"]
        seconds = [run_child(*command).answer for _ in range(7)]
    print(f"{1000 * statistics.median(seconds):.1f} ms of CPU, imports included (median of 7)")


def count_false_verdicts(trials=2000):
    """The policy and the log have the same distribution, so any "better" or "worse" is false."""
    import numpy as np
    from scipy import stats

    from hybridrl.reports.significance import compute_verdict
    from hybridrl.runs.evaluation.confidence import compute_fixed_interval
    from hybridrl.runs.evaluation.summaries import extend_ranges, get_bounds

    rng = np.random.default_rng(1)
    returns = {
        "Normal": lambda size: rng.normal(size=size),
        "Exponential": lambda size: rng.exponential(size=size),
        "5% costly failures": lambda size: rng.normal(size=size) - 40 * (rng.random(size) < 0.05),
    }
    print_headings("Returns", "Test episodes", "Log episodes", "False verdicts", "With Welch's test alone")
    for name, draw in returns.items():
        for tested, logged in [(100, 10), (20, 200), (100, 1000)]:
            policies, logs = draw((trials, tested)), draw((trials, logged))
            false = 0
            for policy, log in zip(policies, logs, strict=True):
                returns_seen = {"return": np.append(policy, log)}
                bounds = get_bounds(extend_ranges({}, returns_seen), "return")
                summary = {"return_mean": policy.mean(), "return_std": policy.std(ddof=1)}
                summary |= {"return_ci": compute_fixed_interval(policy, *bounds), "log_episodes": logged}
                summary |= {"log_return_mean": log.mean(), "log_return_std": log.std(ddof=1)}
                false += compute_verdict(summary).outcome != "inconclusive"
            welch = np.mean(stats.ttest_ind(policies, logs, axis=1, equal_var=False).pvalue < 0.05)
            print_row(name, tested, logged, f"{false / trials:.1%}", f"{welch:.1%}")


if __name__ == "__main__":
    {"time": time_report, "verdicts": count_false_verdicts}[sys.argv[1]](*sys.argv[2:])
