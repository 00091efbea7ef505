"""Hybrid reinforcement learning: logs and a simulator in, a verified policy out."""

import importlib
from typing import TYPE_CHECKING, Any

import gymnasium

from hybridrl.core.errors import InputError, RunError

if TYPE_CHECKING:
    from hybridrl.acting.policy_kinds import register_policy_kind
    from hybridrl.algorithms.catalogue import register_algorithm
    from hybridrl.comparisons.comparison import compare
    from hybridrl.data.dataset import Dataset
    from hybridrl.data.loading import load_dataset
    from hybridrl.experiments.catalogue import reproduce
    from hybridrl.exports.exporting import export
    from hybridrl.nets.network import register_network
    from hybridrl.runs.api.agent import Agent
    from hybridrl.runs.api.collect import collect
    from hybridrl.runs.api.evaluate import evaluate
    from hybridrl.runs.api.inspect import inspect
    from hybridrl.runs.api.resume import resume
    from hybridrl.runs.api.retrain import retrain
    from hybridrl.runs.api.train import train
    from hybridrl.runs.storage.report_file import report
    from hybridrl.runs.storage.saved_policy import SavedPolicy, load_policy
    from hybridrl.runs.training.callbacks import Callback, StopTraining
    from hybridrl.runs.training.results import Run

__version__ = "0.6.0"

__all__ = [
    "Agent",
    "Callback",
    "Dataset",
    "InputError",
    "Run",
    "RunError",
    "SavedPolicy",
    "StopTraining",
    "collect",
    "compare",
    "evaluate",
    "export",
    "inspect",
    "load_dataset",
    "load_policy",
    "register_algorithm",
    "register_network",
    "register_policy_kind",
    "report",
    "reproduce",
    "resume",
    "retrain",
    "train",
]

# Imported on first use, so that each job pays only for the libraries that it needs.
_MODULES = {
    "Callback": "runs.training.callbacks",
    "StopTraining": "runs.training.callbacks",
    "register_policy_kind": "acting.policy_kinds",
    "Agent": "runs.api.agent",
    "compare": "comparisons.comparison",
    "export": "exports.exporting",
    "register_algorithm": "algorithms.catalogue",
    "register_network": "nets.network",
    "report": "runs.storage.report_file",
    "resume": "runs.api.resume",
    "retrain": "runs.api.retrain",
    "Dataset": "data.dataset",
    "Run": "runs.training.results",
    "SavedPolicy": "runs.storage.saved_policy",
    "collect": "runs.api.collect",
    "evaluate": "runs.api.evaluate",
    "inspect": "runs.api.inspect",
    "load_dataset": "data.loading",
    "load_policy": "runs.storage.saved_policy",
    "reproduce": "experiments.catalogue",
    "train": "runs.api.train",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'hybridrl' has no attribute '{name}'")
    return getattr(importlib.import_module(f"hybridrl.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


gymnasium.register(
    "hybridrl/CombinationLock-v0",
    entry_point="hybridrl.envs.lock:CombinationLock",
    vector_entry_point="hybridrl.envs.lock:CombinationLockVector",
)
gymnasium.register(
    "hybridrl/ContinuousLock-v0",
    entry_point="hybridrl.envs.continuous_lock:ContinuousLock",
    vector_entry_point="hybridrl.envs.continuous_lock:ContinuousLockVector",
)
gymnasium.register("hybridrl/Vault-v0", entry_point="hybridrl.envs.vault:Vault", max_episode_steps=300)
