"""The registry of algorithms: learners by name, and the variant that settings select."""

import dataclasses
import functools
import re
from collections.abc import Collection, Mapping
from pkgutil import resolve_name
from typing import Any

from hybridrl.algorithms.exploration.bonus import BonusConfig, BonusLearner
from hybridrl.algorithms.finetune import FinetuneConfig, create_finetune_factory
from hybridrl.algorithms.learner import Learner, TaskSpec
from hybridrl.algorithms.wrappers import WrapperFactory
from hybridrl.core.errors import InputError
from hybridrl.core.plugins import import_plugins
from hybridrl.core.settings import build_config, get_setting_names
from hybridrl.core.transitions import TransitionTable

# Imported on first use, since each has its own dependencies.
LEARNERS = {
    "deep-hyq": "hybridrl.algorithms.deep_hyq:DeepHyQ",
    "deep-hyac": "hybridrl.algorithms.hyac.learner:DeepHyac",
    "rlpd": "hybridrl.algorithms.rlpd:Rlpd",
    "sac": "hybridrl.algorithms.rlpd:Sac",
    "ddpgfd": "hybridrl.algorithms.rlpd:Ddpgfd",
    "hyq": "hybridrl.algorithms.hyq:HyQ",
    "pevi": "hybridrl.algorithms.pevi:Pevi",
    "sysid": "hybridrl.algorithms.sysid:SysId",
    "hoovi": "hybridrl.algorithms.hoovi:Hoovi",
    "hac": "hybridrl.algorithms.hac:Hac",
    "trpo": "hybridrl.algorithms.hnpg:Trpo",
    "hnpg": "hybridrl.algorithms.hnpg:Hnpg",
    "dqn": "hybridrl.algorithms.deep_hyq:Dqn",
    "dqfd": "hybridrl.algorithms.dqfd:Dqfd",
    "cql": "hybridrl.algorithms.cql:Cql",
    "finetune": "hybridrl.algorithms.finetune:Finetune",
    "bc": "hybridrl.algorithms.bc:Bc",
    "dagger": "hybridrl.algorithms.dagger:Dagger",
    "irl": "hybridrl.algorithms.irl:Irl",
    "ppo": "hybridrl.algorithms.ppo:Ppo",
    "rnd": "hybridrl.algorithms.rnd:Rnd",
}

# The algorithms that take an exploration bonus.
_EXPLORERS = {
    "hyq": "hybridrl.algorithms.exploration.finite_horizon:FiniteHorizonExplorer",
    "deep-hyq": "hybridrl.algorithms.exploration.off_policy:OffPolicyExplorer",
    "rlpd": "hybridrl.algorithms.exploration.off_policy:OffPolicyExplorer",
}

# A run's files store only a name, never a module to import.
_REGISTERED: dict[str, type[Learner]] = {}

_UNCALLED_HOOKS = {
    "log_penalty": "Name it `compute_offline_penalty`.",
    "seen_after": "Name it `observed_offsets`.",
    "variant": "Register each variant under its own name.",
}


def register_algorithm(name: str, learner: type[Learner]) -> None:
    """Make a `Learner` class of your own available as `algo=name`, in this process.

    Commands, and the processes of `compare`, first import the modules in `HYBRIDRL_PLUGINS`, which call this.

    Args:
        name: Lower-case letters, digits and hyphens. It must not be the name of a built-in algorithm.
        learner: A subclass of `Learner` whose `Config` is the dataclass of its settings.
    """
    if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9-]*", name)):
        raise InputError(f"An algorithm's name must be lower-case letters, digits and hyphens, not {name!r}.")
    if name == "auto" or name in LEARNERS:
        raise InputError(f"name={name!r} is taken by a built-in algorithm.")
    if not (isinstance(learner, type) and issubclass(learner, Learner)):
        raise InputError(f"learner must be a subclass of Learner, but is {learner!r}.")
    if not dataclasses.is_dataclass(getattr(learner, "Config", None)):
        raise InputError(f"{learner.__name__} needs a `Config`: the dataclass of its settings.")
    for owner in (learner, getattr(learner, "rule_type", None)):
        if hook := next((hook for hook in _UNCALLED_HOOKS if hasattr(owner, hook)), None):
            raise InputError(
                f"{learner.__name__} defines `{hook}`, which is never called. {_UNCALLED_HOOKS[hook]}"
            )
    _REGISTERED[name] = learner


def get_registered_modules() -> set[str]:
    """Return the modules of the registered learners, whose record types a checkpoint may store."""
    return {learner.__module__ for learner in _REGISTERED.values()}


def list_algorithm_names() -> list[str]:
    import_plugins()
    return [*LEARNERS, *_REGISTERED]


def choose_algorithm(
    name: str, problem: TaskSpec, setting_names: Collection[str], tables: Collection[TransitionTable] = ()
) -> str:
    """Return `name`, or for "auto" the default algorithm.

    Args:
        name: The `algo` setting.
        problem: The task.
        setting_names: The user's settings. One that only one candidate takes selects it.
        tables: The offline datasets.
    """
    if name != "auto":
        return name
    if "oracle" in setting_names or (problem.horizon is not None and problem.spaces.action.is_discrete):
        return "hyq"
    if problem.spaces.action.is_enumerable:
        return "deep-hyq"
    return resolve_name("hybridrl.algorithms.hyac.selection:choose_actor_critic")(
        problem, setting_names, tables
    )


def get_learner_class(name: str) -> Any:
    """Return the class of the algorithm `name`, regardless of variants."""
    if name in LEARNERS:
        return resolve_name(LEARNERS[name])
    if name not in (names := list_algorithm_names()):
        raise InputError(
            f"Unknown algorithm '{name}'. Choose algo from: auto, {', '.join(names)}. For your own, set "
            "HYBRIDRL_PLUGINS to the module that calls hybridrl.register_algorithm."
        )
    return _REGISTERED[name]


def select_learner_factory(name: str, problem: TaskSpec, settings: Mapping[str, Any]) -> Any:
    """Return the `Learner` class to build, or a `WrapperFactory` with the same interface.

    Args:
        name: The algorithm's name.
        problem: The task.
        settings: The user's settings. Any setting of `BonusConfig` selects the bonus wrapper.
    """
    if name == "finetune":
        base_name = choose_algorithm(build_config(FinetuneConfig, settings).base, problem, settings)
        return create_finetune_factory(base_name, _select_variant(base_name, problem, settings), problem)
    learner_class = _select_variant(name, problem, settings)
    if name in _EXPLORERS and settings.keys() & get_setting_names(BonusConfig):
        wrap = functools.partial(BonusLearner, explorer_class=resolve_name(_EXPLORERS[name]))
        return WrapperFactory(learner_class, BonusConfig, wrap)
    return learner_class


def _select_variant(name: str, problem: TaskSpec, settings: Mapping[str, Any]) -> type[Learner]:
    is_enumerable = problem.spaces.action.is_enumerable
    match name:
        case "deep-hyq" if settings.get("preset") == "guided":
            return resolve_name("hybridrl.algorithms.guided_hyq:GuidedHyQ")
        case "cql" if not is_enumerable:
            return resolve_name("hybridrl.algorithms.cql:ContinuousCql")
        case "irl" if resolve_name("hybridrl.algorithms.irl:should_solve_exactly")(problem, settings):
            return resolve_name("hybridrl.algorithms.irl_tabular:TabularIrl")
        case "irl" if not is_enumerable:
            return resolve_name("hybridrl.algorithms.irl:ContinuousIrl")
    return get_learner_class(name)
