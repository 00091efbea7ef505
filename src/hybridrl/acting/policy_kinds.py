"""The registry of policy classes. A file stores only a class's `kind`, never a module to import."""

import pkgutil
import re
from typing import Any

from hybridrl.core.errors import InputError
from hybridrl.core.plugins import import_plugins

# Imported on first use.
BUILT_IN_KINDS = {
    "actor": "hybridrl.nets.actor_critic:ActorPolicy",
    "categorical": "hybridrl.nets.categorical_policy:CategoricalPolicy",
    "chunked-actor": "hybridrl.nets.mixture_actor:ChunkedActorPolicy",
    "mixture-actor": "hybridrl.nets.mixture_actor:MixtureActorPolicy",
    "q-network": "hybridrl.nets.q_network:QNetworkPolicy",
    "stepwise-actor": "hybridrl.nets.stepwise_actor:StepwiseActorPolicy",
    "stepwise-q": "hybridrl.oracles.policy:StepwiseQPolicy",
}

_registered_classes: dict[str, type] = {}


def register_policy_kind[T: type](policy_class: T) -> T:
    """Allow this process to save and load instances of `policy_class`, in policy files and checkpoints.

    Another process must import the registering module too, or name it in `HYBRIDRL_PLUGINS`.

    Args:
        policy_class: A class with a unique `kind` (lower-case letters, digits and hyphens), `export()`, the
            class method `restore(spaces, settings, arrays)`, and either `choose` or both `create_state` and
            `choose_with_state`. Its instances have the attribute `spaces`.

    Returns:
        `policy_class`, so that this function can be a decorator.
    """
    if not isinstance(policy_class, type):
        raise InputError(f"policy_class must be a class, but is {policy_class!r}.")
    class_name, kind = policy_class.__qualname__, getattr(policy_class, "kind", None)
    if not (isinstance(kind, str) and re.fullmatch(r"[a-z][a-z0-9-]*", kind)):
        raise InputError(
            f"{class_name}.kind must be lower-case letters, digits and hyphens, but is {kind!r}."
        )
    if kind in BUILT_IN_KINDS:
        raise InputError(f"{class_name}.kind={kind!r} is the kind of a built-in policy class.")
    # A class may be redefined under its own name, as in a notebook.
    if (previous_name := _registered_classes.get(kind, policy_class).__qualname__) != class_name:
        raise InputError(f"{class_name}.kind={kind!r} is already registered by {previous_name}.")
    is_stateful = hasattr(policy_class, "create_state") or hasattr(policy_class, "choose_with_state")
    required = ["export", "restore", *(["create_state", "choose_with_state"] if is_stateful else ["choose"])]
    if missing := [name for name in required if not callable(getattr(policy_class, name, None))]:
        raise InputError(f"The policy class {class_name} lacks these methods: {', '.join(missing)}.")
    _registered_classes[kind] = policy_class
    return policy_class


def get_policy_class(kind: str) -> Any:
    """Return the built-in or registered class of `kind`. An unknown `kind` imports the plugins first."""
    if kind in BUILT_IN_KINDS:
        return pkgutil.resolve_name(BUILT_IN_KINDS[kind])
    if kind not in _registered_classes:
        import_plugins()
    if kind not in _registered_classes:
        raise InputError(
            f"Unknown policy kind {kind!r}. Import the module that calls hybridrl.register_policy_kind "
            "for it, or set HYBRIDRL_PLUGINS to that module."
        )
    return _registered_classes[kind]


def is_registered_policy(value: object) -> bool:
    """Return whether `value` is an instance of a class whose `kind` was registered by the user."""
    kind = getattr(type(value), "kind", None)
    return isinstance(kind, str) and kind in _registered_classes
