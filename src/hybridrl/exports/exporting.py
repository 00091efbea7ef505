"""Export a policy to a format that runs without this package."""

import os
from pathlib import Path

from hybridrl.core.errors import InputError, create_missing_extra_error
from hybridrl.core.output_files import create_atomically, validate_new_path
from hybridrl.oracles.policy import StepwiseQPolicy
from hybridrl.runs.evaluation.policy_resolution import RunSource, get_saved_policy


def export(run: RunSource, *, onnx: str | os.PathLike[str]) -> Path:
    """Export a policy as an ONNX model, and return the model's path.

    The model maps raw observations to actions of the environment's action space. It is written only if ONNX
    Runtime reproduces the library's actions with it.

    Args:
        run: A `Run`, a run directory, a policy file or a `SavedPolicy`.
        onnx: The file to write. It must not exist.
    """
    path, policy = validate_new_path(onnx), get_saved_policy(run)
    if isinstance(policy.model, StepwiseQPolicy) and policy.model.oracle.name == "trees":
        raise InputError(
            "A policy of scikit-learn regressors cannot be exported to ONNX. Use it through load_policy, "
            "or train with the tabular, linear, latent or mlp oracle."
        )
    try:
        from hybridrl.exports.onnx_policy import convert_to_onnx
        from hybridrl.exports.validation import validate_model
    except ModuleNotFoundError as error:
        raise create_missing_extra_error("Exporting to ONNX", "onnx") from error

    serialized_model = convert_to_onnx(policy).SerializeToString()
    validate_model(serialized_model, policy)
    with create_atomically(path) as temporary_path:
        temporary_path.write_bytes(serialized_model)
    return path
