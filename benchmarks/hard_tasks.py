"""The tasks of the hard suite: an environment, an offline dataset, a step budget and published results."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import hard_logs
import numpy as np
from filelock import FileLock
from race_tasks import PUBLIC_DATASETS

import hybridrl

METAWORLD_TASK_NAMES = ("pick-place-v3", "assembly-v3", "stick-pull-v3", "box-close-v3")
HELD_OUT_GROUP = "metaworld-held-out"
_HELD_OUT_COUNT = 6

# The best mean return of FlashSAC, SimbaV2 and XQC by online steps, with no log, on the v4 tasks.
PUBLISHED_RETURNS = {
    "HalfCheetah-v5": {100_000: 9815, 200_000: 10_835},
    "Hopper-v5": {100_000: 2927, 200_000: 3650},
    "Walker2d-v5": {100_000: 4488, 200_000: 5311},
    "Ant-v5": {100_000: 3942, 200_000: 5856},
    "Humanoid-v5": {100_000: 6138, 200_000: 9640},
}


@dataclass(frozen=True)
class Task:
    name: str
    group: str
    env: str
    steps: int
    log: Path | Callable  # A public dataset, or a function that builds the dataset.
    metrics: tuple[str, ...] = ("success",)
    episode_count: int = 100  # Of the saved policy's evaluation.
    env_args: dict = field(default_factory=dict)

    def prepare_log(self, cache_directory):
        """Return the path of the offline dataset, which is built on a cache miss."""
        if isinstance(self.log, Path):
            return self.log
        path = cache_directory / f"{self.name}.npz"
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                hybridrl.load_dataset(self.log(), self.env, env_args=self.env_args).save(path)
        return path


def create_metaworld_task(name, group):
    log = partial(hard_logs.build_metaworld_log, name)
    return Task(name, group, "hard_envs:make_metaworld_env", 50_000, log, env_args={"task_name": name})


def create_locomotion_task(env_id):
    log = partial(hard_logs.build_locomotion_log, env_id)
    return Task(env_id, "locomotion", env_id, 100_000, log, ("return",), episode_count=30)


def draw_held_out_tasks(seed):
    """Draw from the Meta-World tasks that informed no default."""
    from metaworld.env_dict import ALL_V3_ENVIRONMENTS

    candidates = sorted(ALL_V3_ENVIRONMENTS.keys() - set(METAWORLD_TASK_NAMES))
    names = np.random.default_rng(seed).choice(candidates, _HELD_OUT_COUNT, replace=False).tolist()
    return [create_metaworld_task(name, HELD_OUT_GROUP) for name in names]


TASKS = [
    *(create_metaworld_task(name, "metaworld") for name in METAWORLD_TASK_NAMES),
    *map(create_locomotion_task, PUBLISHED_RETURNS),
    Task(
        "pusht",
        "other",
        "hard_envs:make_pusht_env",
        200_000,
        hard_logs.build_pusht_log,
        ("success", "return"),
    ),
    Task("fetch", "other", "hard_envs:make_fetch_env", 15_000, hard_logs.build_fetch_log),
    # An episode's success is that of its last step, so the door must still be open then.
    Task(
        "door",
        "other",
        "gymnasium_robotics:AdroitHandDoor-v1",
        50_000,
        PUBLIC_DATASETS / "minari/D4RL/door/human-v2",
    ),
    Task(
        "pusht-pixels",
        "other",
        "hard_envs:make_pusht_pixels_env",
        40_000,
        partial(hard_logs.build_pusht_log, has_pixels=True),
        ("success", "return"),
    ),
]
GROUPS = ("metaworld", HELD_OUT_GROUP, "locomotion", "other")


def select_tasks(names, draw_seed):
    """Return the tasks with any of `names` as their name or group. Held-out tasks are drawn only if named."""
    tasks = TASKS + (draw_held_out_tasks(draw_seed) if HELD_OUT_GROUP in names else [])
    selected = {task.name: task for name in names for task in tasks if name in (task.name, task.group)}
    return list(selected.values())
