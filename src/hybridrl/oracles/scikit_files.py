"""Save and load scikit-learn regressors with skops, so that loading a file executes no code from it.

Compiled predictors use their stored arrays as memory indices without bounds checks. So a regressor must
either predict with NumPy alone, or consist of trees, whose indices are validated here. The two kinds cannot
be combined: a transformer before a tree would change the input width that the indices were validated for.
"""

import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import skops.io

from hybridrl.core.errors import InputError

# Packages of scikit-learn.
_NUMPY_PACKAGES = {
    "dummy",
    "gaussian_process",
    "kernel_approximation",
    "kernel_ridge",
    "linear_model",
    "neural_network",
    "pipeline",
    "preprocessing",
}
_TREE_PACKAGES = {"_loss", "dummy", "ensemble", "tree"}
_TREE_ENSEMBLES = {
    "ExtraTreesRegressor",
    "GradientBoostingRegressor",
    "HistGradientBoostingRegressor",
    "RandomForestRegressor",
    "TreePredictor",
    "_BinMapper",
}
# The types that those regressors contain and that skops does not trust by default.
_TRUSTED_TYPES = [
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
    "sklearn.neural_network._stochastic_optimizers.AdamOptimizer",
    "sklearn.neural_network._stochastic_optimizers.SGDOptimizer",
    "sklearn.tree._tree.Tree",
    *(
        f"sklearn.gaussian_process.kernels.{name}"
        for name in ("ConstantKernel", "DotProduct", "Matern", "Product", "RBF", "Sum", "WhiteKernel")
    ),
]


def dumps(regressors: list[Any]) -> bytes:
    return skops.io.dumps(regressors, compression=zipfile.ZIP_DEFLATED, compresslevel=1)


def loads(data: bytes, width: int) -> list[Any]:
    """Load regressors from `data`. Raises `InputError` if one is unsafe on inputs with `width` features."""
    try:
        if untrusted := set(skops.io.get_untrusted_types(data=data)).difference(_TRUSTED_TYPES):
            raise _create_unsupported_error(untrusted)
        regressors = skops.io.loads(data, trusted=_TRUSTED_TYPES)
        for regressor in regressors:
            _validate_regressor(regressor, width)
    except (zipfile.BadZipFile, AttributeError) as error:
        raise InputError(f"The saved regressor is damaged: {error}") from error
    return regressors


def _validate_regressor(regressor: Any, width: int) -> None:
    components = [
        component
        for component in _iterate_components(regressor, {})
        if _get_package(component) not in ("builtins", "numpy")
    ]
    packages = {type(component).__name__: _get_package(component) for component in components}
    if set(packages.values()) <= _NUMPY_PACKAGES:
        return
    if unsupported := {
        name
        for name, package in packages.items()
        if package not in _TREE_PACKAGES or (package == "ensemble" and name not in _TREE_ENSEMBLES)
    }:
        raise _create_unsupported_error(unsupported)
    if not all(_has_valid_indices(component, width) for component in components):
        raise InputError("The regressor's trees are damaged, or use categorical splits or a custom `init`.")


def _get_package(component: Any) -> str:
    return type(component).__module__.removeprefix("sklearn.").partition(".")[0]


def _has_valid_indices(component: Any, width: int) -> bool:
    match type(component).__name__:
        case "Tree":
            if not (
                component.node_count == component.capacity
                and component.n_outputs == component.max_n_classes == 1
            ):
                return False
            left = component.children_left
            return _is_valid_tree(left != -1, left, component.children_right, component.feature, width)
        case "TreePredictor":
            nodes = component.nodes
            splits = nodes["is_leaf"] == 0, nodes["left"], nodes["right"], nodes["feature_idx"]
            return _is_valid_tree(*splits, width) and not nodes["is_categorical"].any()
        case "_BinMapper":
            return not np.any(component.is_categorical_)
        case "GradientBoostingRegressor":
            has_constant_init = (
                type(component.init_).__name__ == "DummyRegressor" and component.init_.n_outputs_ == 1
            )
            return has_constant_init and component.estimators_.shape[1] == 1
    return True


def _is_valid_tree(
    is_split: np.ndarray, left: np.ndarray, right: np.ndarray, features: np.ndarray, width: int
) -> bool:
    """Whether every split reads a valid feature and has later nodes as children, so traversal ends."""
    left, right, features = left[is_split], right[is_split], features[is_split]
    children = np.array([left, right])
    is_valid_child = (children > np.flatnonzero(is_split)) & (children < len(is_split))
    return bool(len(is_split) and is_valid_child.all() and ((features >= 0) & (features < width)).all())


def _iterate_components(value: Any, visited: dict[int, Any]) -> Iterator[Any]:
    """Yield `value` and every object reachable from it."""
    if id(value) in visited:
        return
    visited[id(value)] = value
    yield value
    if isinstance(value, np.ndarray):
        children: Any = value.ravel() if value.dtype == object else ()
    elif isinstance(value, list | tuple | set):
        children = value
    else:
        children = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
    for child in children:
        yield from _iterate_components(child, visited)


def _create_unsupported_error(names: set[str]) -> InputError:
    return InputError(
        f"A regressor that contains {', '.join(sorted(names))} cannot be saved and loaded safely. Use a "
        "tree, a forest or gradient boosting; or a linear model, kernel ridge, a Gaussian process or "
        "MLPRegressor, alone or in a pipeline with scikit-learn's preprocessing."
    )
