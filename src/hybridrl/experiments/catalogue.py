"""The registry of experiments, and `reproduce`."""

import os
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hybridrl.core.errors import InputError

# Each is `run(out, settings, progress)`, imported on demand.
EXPERIMENTS = {
    "lock": "hybridrl.experiments.lock:run",
    "continuous-lock": "hybridrl.experiments.continuous_lock:run",
    "montezuma": "hybridrl.experiments.montezuma:run",
    "mixtures": "hybridrl.experiments.mixtures:run",
    "recovery": "hybridrl.experiments.recovery:run",
    "forgetting": "hybridrl.experiments.forgetting:run",
    "regret": "hybridrl.experiments.regret:run",
    "improvement": "hybridrl.experiments.improvement:run",
    "oracle-cost": "hybridrl.experiments.oracle_cost:run",
    "reward-agnostic": "hybridrl.experiments.reward_agnostic:run",
    "ftpedel": "hybridrl.experiments.ftpedel:run",
}


def reproduce(
    name: str,
    out: str | os.PathLike[str] | None = None,
    seed: int = 0,
    settings: Mapping[str, Any] | None = None,
    *,
    progress: bool = False,
) -> Any:
    """Run a published experiment.

    Args:
        name: The experiment, such as "lock" or "recovery".
        out: A new output directory. With None, nothing is saved.
        seed: The seed of the offline datasets and of training.
        settings: The experiment's settings, as for `--set`.
        progress: Whether to show progress on standard error.

    Returns:
        The `Run` of an experiment that trains once. Otherwise its `Findings`, with `table`, `summary` and
            `figure`. The figure requires the `plot` extra.
    """
    if name not in EXPERIMENTS:
        raise InputError(f"Unknown experiment '{name}'. Choose from: {', '.join(EXPERIMENTS)}.")
    out = None if out is None else Path(out).expanduser()
    settings = {key.replace("-", "_"): value for key, value in (settings or {}).items()}
    return pkgutil.resolve_name(EXPERIMENTS[name])(out, {"seed": seed} | settings, progress)
