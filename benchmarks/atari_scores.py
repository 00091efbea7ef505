"""Scores on Atari: 30 minutes a learner on the hard Montezuma dataset, the other datasets, and a second game.

taskset -c 0 python benchmarks/atari_scores.py --out DIR [ROW ...]

Each row is one `hybridrl reproduce montezuma` in its own directory, so a second call resumes the
first, and two calls with different rows can share DIR. The table has every row that is finished.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

HALF_HOUR = {"max_seconds": 1800, "steps": 10_000_000}
# The baselines get the guided preset's network and reward scale. An offline learner makes 20 iterations of
# `offline_updates`, which are set so that its time runs out first.
NETWORK, REWARDS = {"hidden": [256, 256]}, {"reward_power": 0.4}
PRIVATE_EYE = {"game": "ALE/PrivateEye-v5"}
ROWS = {
    "easy": HALF_HOUR | {"dataset": "easy"},
    "medium": HALF_HOUR | {"dataset": "medium"},
    "hard": HALF_HOUR,
    "bc": HALF_HOUR | NETWORK | {"algo": "bc", "offline_updates": 22_000},
    "cql": HALF_HOUR | NETWORK | REWARDS | {"algo": "cql", "offline_updates": 5000},
    "dqfd": HALF_HOUR
    | NETWORK
    | REWARDS
    | {"algo": "dqfd", "offline_updates": 10_000, "check_every": 25_000},
    "rnd": HALF_HOUR
    | NETWORK
    | {"algo": "rnd", "epochs": 4, "discount": 0.999},  # The last two as published.
    "private-eye": PRIVATE_EYE,
    "private-eye-online": PRIVATE_EYE | {"dataset": "none"},
}


def format_row(name: str, summary: dict) -> str:
    low, high = summary["return_ci"] or [summary["return_mean"]] * 2
    cells = [
        name,
        f"`{summary['algo']}`",
        f"{summary['return_mean']:,.0f} ({low:,.0f} to {high:,.0f})",
        f"{summary['online_steps']:,}",
        f"{summary['learner']['updates']:,}",
        f"{summary['total_steps']:,}",
        f"{summary['seconds'] / 60:.1f}",
    ]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seed", default="1")
    options = parser.parse_args()
    for name in options.rows or ROWS:
        if not (options.out / name / "summary.json").exists():
            command = [sys.executable, "-m", "hybridrl", "reproduce", "montezuma", "--seed", options.seed]
            settings = [f"--set={key}={value}" for key, value in ROWS[name].items()]
            subprocess.run([*command, "--out", options.out / name, *settings], check=True, stdout=sys.stderr)
    print("| Row | Learner | Score | Online steps | Updates | Total steps | Total minutes |")
    print("|---" * 7 + "|")
    for name in ROWS:
        if (path := options.out / name / "summary.json").exists():
            print(format_row(name, json.loads(path.read_text())))
