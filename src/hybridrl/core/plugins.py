"""Import the user's plugin modules, which register algorithms and policy kinds."""

import os

from hybridrl.core.imports import import_user_module


def import_plugins() -> None:
    """Import each module in the environment variable `HYBRIDRL_PLUGINS`, separated by commas or spaces."""
    for module_name in os.environ.get("HYBRIDRL_PLUGINS", "").replace(",", " ").split():
        import_user_module(module_name)
