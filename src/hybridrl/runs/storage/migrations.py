"""Migrations of the records that earlier releases stored in checkpoints."""

from collections.abc import Callable
from typing import Any

from hybridrl.envs.runners.episode_tracker import EpisodeResults

# Serialization format 1 stored a record by module and class name. The modules are relative to the package.
FORMAT_1_TAGS = {
    "data.mixture": {"WeightedRows": "weighted-rows", "ShareSchedule": "offline-ratio-schedule"},
    "algorithms.learner": {"Problem": "task-spec"},
    "core.protocols": {"Situation": "policy-input"},
    "data.batches": {"Windows": "n-step-batch"},
    "algorithms.bonus": {"Both": "bonus-state"},
    "algorithms.bonus_minibatch": {"Exploring": "off-policy-explorer-state"},
    "algorithms.bonus_stepwise": {
        "Exploring": "finite-horizon-explorer-state",
        "Optimistic": "optimistic",
        "OptimisticPolicy": "optimistic-policy",
    },
    "algorithms.hac": {"Hac.Config": "hac-config", "State": "hac-state"},
    "algorithms.hnpg": {"Spread": "target-statistics", "Stage": "step-actor-critic", "State": "hnpg-state"},
    "algorithms.hoovi": {"State": "hoovi-state"},
    "algorithms.hyq": {"HyQ.Config": "hyq-config", "State": "hyq-state"},
    "algorithms.irl_tabular": {"State": "tabular-irl-state"},
    "algorithms.minibatch": {"Networks": "train-state", "Scales": "normalizers", "State": "off-policy-state"},
    "algorithms.pevi": {"Pevi.Config": "pevi-config"},
    "algorithms.ppo": {"State": "ppo-state"},
    "algorithms.rnd": {"Curiosity": "curiosity-state", "RunningReturn": "running-return"},
    "algorithms.sysid": {"SysId.Config": "sysid-config"},
    "core.spaces": {"Part": "space-leaf", "Space": "space", "Spaces": "env-spaces"},
    "core.transitions": {"Table": "transition-table"},
    "data.sources": {"ReplayMark": "replay-cursor"},
    "nets.actor_critic": {"ActorPolicy": "actor-policy"},
    "nets.distillation": {"Reference": "rnd-target"},
    "nets.epochs": {"Trained": "epoch-train-state"},
    "nets.features": {"Features": "features"},
    "nets.moments": {"Moments": "moments"},
    "nets.novelty": {"Distiller": "rnd-novelty-model"},
    "nets.q_network": {"QNetworkPolicy": "q-network-policy"},
    "nets.stepwise_actor": {"StepwiseActorPolicy": "stepwise-actor-policy"},
    "nets.value_scale": {"ValueScale": "value-normalizer"},
    "nets.waves": {"Waves": "random-fourier-features"},
    "oracles.distilled": {"Surprise": "rnd-novelty"},
    "oracles.latent": {"Latent": "latent-oracle"},
    "oracles.linear": {"Linear": "linear-oracle"},
    "oracles.mlp": {"Mlp": "mlp-oracle"},
    "oracles.novelty": {"Ellipses": "ellipses", "Visits": "visits"},
    "oracles.oracle": {"OracleConfig": "oracle-config"},
    "oracles.pessimistic": {"Pessimistic": "pessimistic-oracle"},
    "oracles.policy": {"QFunction": "q-function", "StepwiseQPolicy": "stepwise-q-policy"},
    "oracles.scikit": {"Scikit": "scikit-oracle"},
    "oracles.tabular": {"Tabular": "tabular-oracle"},
    "runs.allowance": {"Allowance": "evaluation-budget"},
    "runs.checkpoints": {"Span": "replay-segment", "StoredReplay": "stored-replay"},
    "runs.run_log": {"RunLog": "offline-data", "_StoredStacks": "stored-stacks"},
    "runs.scores": {"Score": "episode-returns"},
    "runs.trainer": {"Books": "trainer-counters"},
    "runs.verification": {"Candidate": "evaluated-policy"},
}

# By tag: the current name of each field that a release stored under another.
RENAMED_FIELDS: dict[str, dict[str, str]] = {
    "actor-policy": {"samples": "is_stochastic", "fixed_deviation": "fixed_std"},
    "bonus-state": {"plain": "base"},
    "curiosity-state": {"reference": "target", "running": "running_return", "largest_reward": "max_reward"},
    "epoch-train-state": {"optimiser": "optimizer_state"},
    "rnd-novelty": {"distiller": "novelty_model"},
    "off-policy-explorer-state": {"state": "learner_state", "distiller": "novelty_model"},
    "off-policy-state": {
        "networks": "train_state",
        "acting": "behavior_params",
        "scales": "normalizers",
        "updates_owed": "pending_update_count",
    },
    "optimistic": {"ceiling": "upper_bound"},
    "ppo-state": {"trained": "train_state"},
    "q-network-policy": {"scale": "value_normalizer"},
    "replay-cursor": {"added": "insert_count"},
    "stored-replay": {"mark": "cursor"},
    "trainer-counters": {
        "is_checked": "is_evaluated",
        "other_steps": "setup_steps",
        "granted_at": "budget_start_step",
    },
    "transition-table": {
        "slots": "observation_indices",
        "next_slots": "next_observation_indices",
        "successors": "next_row_indices",
    },
    "train-state": {"online": "params", "averaged": "target_params", "optimiser": "optimizer_state"},
    "value-normalizer": {"unit": "scale"},
    "space": {"parts": "leaves"},
    "moments": {"rows": "sample_count"},
    "visits": {"numbering": "state_encoder"},
    "rnd-novelty-model": {
        "waves": "fourier_features",
        "reference": "target",
        "typical": "typical_error",
        "lessons": "update_count",
    },
    "target-statistics": {"deviation": "std"},
    "step-actor-critic": {"spread": "target_statistics", "fits": "fit_count"},
    "hnpg-state": {"stages": "actor_critics"},
    "stepwise-actor-policy": {"samples": "is_stochastic"},
    "hyq-state": {"fits": "fit_count"},
    "hac-state": {"fits": "fit_count"},
}


def _upgrade_evaluated_policy(fields: dict[str, Any]) -> dict[str, Any]:
    if "score" in fields:
        fields["preliminary"] = EpisodeResults.from_returns(fields.pop("score").returns)
    return fields


def _upgrade_ppo_state(fields: dict[str, Any]) -> dict[str, Any]:
    """The layer "logits" was named "head", and had an unused first output."""
    import jax

    def has_head(node: Any) -> bool:
        return isinstance(node, dict) and "head" in node

    def convert(node: Any) -> Any:
        if has_head(node):
            node = dict(node)
            node["logits"] = {name: array[..., 1:] for name, array in node.pop("head").items()}
        return node

    return fields | {"train_state": jax.tree.map(convert, fields["train_state"], is_leaf=has_head)}


# By tag: a function from the stored fields, already renamed, to the current ones. It is idempotent.
UPGRADES: dict[str, Callable[[dict[str, Any]], dict[str, Any]]] = {
    "evaluated-policy": _upgrade_evaluated_policy,
    "ppo-state": _upgrade_ppo_state,
}


def get_format_1_tag(module: str, class_name: str) -> str | None:
    """Return the tag of the class that format 1 stored under `module` and `class_name`, if it has one."""
    if not module.startswith("hybridrl."):
        return None
    return FORMAT_1_TAGS.get(module.removeprefix("hybridrl."), {}).get(class_name)


def migrate_fields(tag: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Return the constructor arguments for the stored `fields` of the record type `tag`."""
    renamed = RENAMED_FIELDS.get(tag, {})
    fields = {renamed.get(name, name): value for name, value in fields.items()}
    return UPGRADES[tag](fields) if tag in UPGRADES else fields
