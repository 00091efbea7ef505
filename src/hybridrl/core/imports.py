"""Import the user's modules and functions by name. Never pass a name that was read from a file."""

import importlib
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from hybridrl.core.errors import InputError, describe_error


def import_user_module(name: str) -> ModuleType:
    """Import the module `name` from `sys.path` or the working directory, or raise `InputError`."""
    # Appended, so that a file in the working directory cannot shadow an installed package.
    if (working_directory := os.getcwd()) not in sys.path:  # noqa: PTH109
        sys.path.append(working_directory)
    try:
        return importlib.import_module(name)
    except Exception as error:
        raise InputError(f"Cannot import '{name}': {describe_error(error)}") from error


def import_user_function(name: str) -> Callable[..., Any]:
    """Import the callable that `name` specifies as `module:function`, or raise `InputError`."""
    module, _, attribute = name.rpartition(":")
    if not module:
        raise InputError(f"Expected a function name of the form module:function, not '{name}'.")
    if not callable(function := getattr(import_user_module(module), attribute, None)):
        raise InputError(f"The module '{module}' has no function '{attribute}'.")
    return function
