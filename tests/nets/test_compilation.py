"""The executable cache never returns a stale or corrupted program, and does not affect the host program."""

import os
import subprocess
import sys
from unittest.mock import Mock

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from hybridrl.nets import compilation
from hybridrl.nets.compilation import CachedJitFunction

pytestmark = pytest.mark.slow

ONES = np.ones(3, np.float32)
HOST_PROGRAM = """
import gc, sys
from pathlib import Path
import jax, hybridrl.nets.compilation

if sys.argv[1] == "warm":
    hybridrl.nets.compilation._compile = None
jax_settings, cache = dict(jax.config.values), Path("cache")
settings = {"hidden": [8], "batch_size": 8, "n_step": 1, "test_episodes": 2, "check_episodes": 2}
hybridrl.train("CartPole-v1", steps=300, out=sys.argv[1], settings=settings)
assert jax.config.values == jax_settings and gc.get_freeze_count() == 0 and jax.device_count() == 2
files = set(cache.rglob("*"))
jax.jit(lambda value: value + 17)(1.0)
assert set(cache.rglob("*")) == files
"""


@pytest.fixture(autouse=True)
def cache_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/hybridrl/programs"


@pytest.fixture
def compile_spy(monkeypatch):
    monkeypatch.setattr(compilation, "_compile", spy := Mock(wraps=compilation._compile))
    return spy


@pytest.fixture
def load_spy(monkeypatch):
    monkeypatch.setattr(
        compilation, "deserialize_and_load", spy := Mock(wraps=compilation.deserialize_and_load)
    )
    return spy


def scale(factor, values):
    return factor * values


def test_a_second_process_reuses_the_cache_and_the_host_settings_are_unchanged(tmp_path, cache_directory):
    def train(name):
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
        subprocess.run([sys.executable, "-c", HOST_PROGRAM, name], env=environment, cwd=tmp_path, check=True)
        entries = {path.name: path.read_bytes() for path in cache_directory.iterdir()}
        arrays = load_file(tmp_path / name / "policy.safetensors")
        return {key: array.tolist() for key, array in arrays.items()}, entries

    cold_policy, cold_entries = train("cold")
    assert cold_entries
    assert train("warm") == (cold_policy, cold_entries)


def test_an_executable_is_loaded_once_when_called_on_its_own_outputs(compile_spy, load_spy):
    values = CachedJitFunction(scale)(2, ONES)
    function = CachedJitFunction(scale)
    for _ in range(3):
        values = function(2, values)
    assert values.tolist() == [16, 16, 16]
    assert (compile_spy.call_count, load_spy.call_count) == (1, 1)


def test_the_output_of_a_loaded_executable_can_be_the_carry_of_a_newly_traced_loop(load_spy):
    def scale_repeatedly(factor, values):
        return jax.lax.scan(lambda carry, _: (factor * carry + ONES, None), values, length=2)[0]

    CachedJitFunction(scale)(2, ONES)
    values = CachedJitFunction(scale)(2, ONES)
    assert load_spy.call_count == 1
    assert CachedJitFunction(scale_repeatedly)(3, values).tolist() == [22, 22, 22]
    assert (values + jax.numpy.ones(3)).tolist() == [3, 3, 3]


@pytest.mark.parametrize("position", [0, 0.5, 0.99, "truncated", "another program"])
def test_a_corrupted_entry_is_recompiled_and_never_loaded(cache_directory, compile_spy, load_spy, position):
    CachedJitFunction(scale)(2, ONES)
    (entry,) = cache_directory.iterdir()
    content = bytearray(entry.read_bytes())
    if position == "truncated":
        del content[1000:]
    elif position == "another program":
        CachedJitFunction(scale)(3, ONES)
        content = next(path for path in cache_directory.iterdir() if path != entry).read_bytes()
    else:
        content[int(position * len(content))] ^= 1
    entry.write_bytes(content)
    compile_spy.reset_mock()
    for load_count in (0, 1):  # The second call loads the replacement.
        assert CachedJitFunction(scale)(2, ONES).tolist() == [2, 2, 2]
        assert (compile_spy.call_count, load_spy.call_count) == (1, load_count)


def test_functions_that_differ_only_in_a_large_constant_do_not_share_an_entry():
    for value in (1, 2):
        table = np.full(10_000, value, np.float32)
        lookup = CachedJitFunction(lambda _, index, table=table: jax.numpy.asarray(table)[index])
        assert lookup(None, 5) == value


def test_functions_that_read_different_arguments_do_not_share_an_entry():
    for index, expected in enumerate((2, 6)):
        assert CachedJitFunction(lambda index, *values: 2 * values[index])(index, 1.0, 3.0) == expected


def test_the_least_recently_used_entry_is_evicted_at_the_size_limit(
    monkeypatch, cache_directory, compile_spy
):
    for factor in (2, 3):
        CachedJitFunction(scale)(factor, ONES)
    for path in cache_directory.iterdir():  # The file system's clock is too coarse to order these.
        os.utime(path, (0, 0))
    max_bytes = 1.25 * sum(path.stat().st_size for path in cache_directory.iterdir())
    monkeypatch.setattr(compilation, "_MAX_CACHE_BYTES", max_bytes)
    for factor in (2, 4, 2):
        CachedJitFunction(scale)(factor, ONES)
    assert compile_spy.call_count == 3
    assert len(list(cache_directory.iterdir())) == 2


def test_an_unusable_cache_directory_is_not_an_error(tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert CachedJitFunction(scale)(2, ONES).tolist() == [2, 2, 2]


def test_nothing_is_written_if_the_user_disabled_the_compilation_cache(cache_directory):
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        assert CachedJitFunction(scale)(2, ONES).tolist() == [2, 2, 2]
    finally:
        jax.config.update("jax_enable_compilation_cache", True)
    assert not cache_directory.exists()


def test_a_host_callback_runs_on_every_call():
    received = []

    def record(_, value):
        jax.debug.callback(lambda value: received.append(int(value)), value)
        return value

    for value in (1, 2):
        CachedJitFunction(record)(None, value)
        jax.effects_barrier()
    assert received == [1, 2]


def test_jax_transformations_and_context_managers_apply(compile_spy):
    function = CachedJitFunction(scale)
    assert jax.grad(lambda value: function(2, value))(1.0) == 2
    with jax.disable_jit():
        assert function(2, ONES).tolist() == [2, 2, 2]
    assert compile_spy.call_count == 0
    function(2, ONES)
    with jax.default_matmul_precision("highest"):
        function(2, ONES)
    assert compile_spy.call_count == 2


def test_compilation_succeeds_if_xla_has_removed_a_speed_option(monkeypatch):
    jax.jit(scale).lower(2, ONES).compile(compilation._SPEED_OPTIONS)  # All of them exist in this release.
    monkeypatch.setattr(compilation, "_SPEED_OPTIONS", {"xla_cpu_removed_option": True})
    assert CachedJitFunction(scale)(2, ONES).tolist() == [2, 2, 2]
