import gc
import os
from pathlib import Path

import pytest

# The suite already has a process on each core, and spends much of its time compiling small programs.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_multi_thread_eigen=false --xla_backend_optimization_level=1")

PUBLIC_DATASETS = Path(__file__).parents[1] / ".." / "shared" / "data"


def pytest_collection_finish():
    gc.freeze()  # The imported modules and the collected tests stay alive, so no collection scans them again.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Apply the `unoptimized` marker, also to the fixtures and the child processes of the test."""
    if not item.get_closest_marker("unoptimized"):
        return (yield)
    import jax

    jax.config.update("jax_disable_most_optimizations", True)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
            return (yield)
    finally:
        jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def public_datasets():
    if not PUBLIC_DATASETS.is_dir():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("../shared/data is absent")
    return PUBLIC_DATASETS
