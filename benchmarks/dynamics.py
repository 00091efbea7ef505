"""How often the dynamics check catches a corrupted log, how often it flags a clean one, and its cost.

A log is caught if it is reported as inconsistent, or read in another way. A corruption that changes under 1%
of a log's rows, such as clipping rewards that are all 1, is omitted. Needs `gymnasium[mujoco]`.
"""

from collections import Counter

import dynamics_tasks
import numpy as np
from measuring import create_parser, get_seeds, print_headings, print_row, time_call

from hybridrl import load_dataset
from hybridrl.data.dynamics.check import check_dynamics
from hybridrl.envs.factory import open_env_factory

EXPLORATION_RATES = (0.0, 0.1, 0.5, 1.0)  # Of the clean logs. The corruptions are applied to the second.
# The reading that undoes each corruption. Any other is a wrong reading.
READINGS = {
    "action scale": "normalized_actions",
    "observation shift": "post_action_observations",
    "reward shift": "shifted_rewards",
    "swapped actions": "swapped_action",
    "swapped columns": "swapped_observation_entries",
    "cumulative rewards": "cumulative_rewards",
}


def record_episodes(make_env, task, exploration_rate, seed):
    """Return a dict of arrays for each episode. Without a policy, the actions are correlated in time."""
    env, rng, episodes = make_env(), np.random.default_rng(seed), []
    env.action_space.seed(seed)
    for _ in range(task.episode_count):
        observation, _ = env.reset(seed=int(rng.integers(2**31)))
        rows, action, is_done = [], env.action_space.sample(), False
        while not is_done:
            if rng.random() < exploration_rate or (task.policy is None and rng.random() < 0.4):
                action = env.action_space.sample()
            elif task.policy is not None:
                action = task.policy(observation)
            next_observation, reward, terminated, truncated, _ = env.step(action)
            is_done = terminated or truncated or len(rows) + 1 == task.max_length
            rows.append(
                (observation, action, float(reward), next_observation, terminated, is_done and not terminated)
            )
            observation = next_observation
        names = "obs", "action", "reward", "next_obs", "terminated", "truncated"
        episodes.append(dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True)))
    return episodes


def list_corruptions(action_space, episodes, rng):
    """Return the functions, by name, that give the changed arrays of an episode."""
    rewards = np.concatenate([episode["reward"] for episode in episodes])
    corruptions = {
        "observation shift": lambda rows: {"obs": rows["next_obs"]},
        "reward shift": lambda rows: {"reward": np.append(0, rows["reward"][:-1])},
        "cumulative rewards": lambda rows: {"reward": rows["reward"].cumsum()},
        "clipped rewards": lambda rows: {"reward": rows["reward"].clip(-1, 1)},
        "missing rewards": lambda rows: {"reward": 0 * rows["reward"]},
        "reward scale": lambda rows: {"reward": 10 * rows["reward"]},
    }
    if np.ptp(rewards) == 0:  # A shift would change only the padding.
        del corruptions["reward shift"]

    def draw_swap(size):
        order, pair = np.arange(size), rng.choice(size, 2, replace=False)
        order[pair] = pair[::-1]
        return order

    if episodes[0]["obs"].ndim == 2:
        columns = draw_swap(episodes[0]["obs"].shape[1])
        corruptions["swapped columns"] = lambda rows: {"obs": rows["obs"][:, columns]}
    if hasattr(action_space, "n"):
        labels = draw_swap(action_space.n)
        corruptions["swapped actions"] = lambda rows: {"action": labels[rows["action"]]}
        return corruptions
    low, high = action_space.low, action_space.high
    center, radius = (0, 2) if (high == 1).all() else ((high + low) / 2, (high - low) / 2)
    corruptions["action scale"] = lambda rows: {"action": (rows["action"] - center) / radius}
    if len(low) > 1:
        entries = draw_swap(len(low))
        corruptions["swapped actions"] = lambda rows: {"action": rows["action"][:, entries]}
    return corruptions


def concatenate_episodes(episodes):
    """Return the log as most recorders store it, without next observations."""
    return {
        name: np.concatenate([rows[name] for rows in episodes]) for name in episodes[0] if name != "next_obs"
    }


def generate_logs(task, seed):
    """Yield each log of `task`, with the name of its corruption or "clean"."""
    clean = [
        record_episodes(task.make_env, task, rate, 10 * seed + index)
        for index, rate in enumerate(EXPLORATION_RATES)
    ]
    yield from (("clean", concatenate_episodes(episodes)) for episodes in clean)
    original = concatenate_episodes(clean[1])
    for name, corrupt in list_corruptions(
        task.make_env().action_space, clean[1], np.random.default_rng(seed)
    ).items():
        log = concatenate_episodes([rows | corrupt(rows) for rows in clean[1]])
        if (
            max((log[key] != original[key]).reshape(len(log[key]), -1).any(axis=1).mean() for key in log)
            >= 0.01
        ):
            yield name, log
    yield (
        "other dynamics",
        concatenate_episodes(record_episodes(task.make_other_env, task, EXPLORATION_RATES[1], seed)),
    )


def measure_task(name, task, seeds, is_verbose, routine_steps):
    """Print the row of `task`, and return its counts."""
    counts, misses, costs = Counter(), Counter(), {"clean": [], "corrupted": []}
    with open_env_factory(task.make_env) as env_factory:
        for seed in seeds:
            for corruption, log in generate_logs(task, seed):
                seconds, (_, report) = time_call(
                    check_dynamics, load_dataset(log, env_factory), env_factory, routine_steps=routine_steps
                )
                group = "clean" if corruption == "clean" else "corrupted"
                is_flagged = report.status == "inconsistent" or bool(report.readings)
                is_wrong = any(
                    not reading.kind.startswith(READINGS.get(corruption, "-")) for reading in report.readings
                )
                counts.update(
                    {
                        group: 1,
                        f"{group} flagged": is_flagged,
                        f"{group} untested": report.status == "untested",
                        "wrong": is_wrong,
                        "repaired": bool(report.readings) and not is_wrong and report.status == "consistent",
                        "stopped": report.is_misread,
                    }
                )
                misses[corruption] += group == "corrupted" and not is_flagged
                costs[group].append((report.steps, seconds))
                if is_verbose:
                    print(
                        f"{name}, {corruption}: {report.status}, {report.steps} steps, {seconds:.2f} s.",
                        *report.problems,
                    )
    max_steps, max_seconds = np.max(costs["clean"] + costs["corrupted"], axis=0)
    print_row(
        name,
        *format_counts(counts),
        f"{np.median(costs['clean'], axis=0)[0]:.0f}, {max_steps:.0f}",
        f"{np.median(costs['clean'], axis=0)[1]:.2f}, {max_seconds:.2f}",
        ", ".join(f"{corruption} ({count})" for corruption, count in misses.items() if count),
    )
    return counts


def format_counts(counts):
    return (
        f"{counts['corrupted flagged']} of {counts['corrupted']}",
        f"{counts['repaired']}, {counts['wrong']}, {counts['stopped']}",
        f"{counts['clean flagged']} of {counts['clean']}",
        counts["clean untested"],
    )


if __name__ == "__main__":
    parser = create_parser(__doc__, seeds=1, first_seed=102)
    parser.add_argument("--tasks", nargs="+", help="the names of the tasks; by default all")
    parser.add_argument("--verbose", action="store_true", help="print the report on each log")
    parser.add_argument("--routine-steps", type=int, help="check as `train` does; by default as `inspect`")
    arguments = parser.parse_args()
    print_headings(
        "Task",
        "Caught",
        "Repaired, misrepaired, stopped",
        "Clean flagged",
        "Clean untested",
        "Steps: clean median, most",
        "CPU seconds: clean median, most",
        "Missed",
    )
    for group_name, tasks in {
        "Development": dynamics_tasks.DEVELOPMENT_TASKS,
        "Validation": dynamics_tasks.VALIDATION_TASKS,
        "Second validation": dynamics_tasks.SECOND_VALIDATION_TASKS,
        "Held out": dynamics_tasks.HELD_OUT_TASKS,
    }.items():
        totals = Counter()
        for name, task in tasks.items():
            if name in (arguments.tasks or tasks):
                totals += measure_task(
                    name, task, get_seeds(arguments), arguments.verbose, arguments.routine_steps
                )
        print_row(f"**{group_name}**", *format_counts(totals), "", "", "")
