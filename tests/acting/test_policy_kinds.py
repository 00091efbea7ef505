import subprocess
import sys
from pathlib import Path

import pytest
from filter_policy import FilterPolicy

import hybridrl
from hybridrl.acting import policy_kinds
from hybridrl.acting.policy_kinds import register_policy_kind


@pytest.fixture(autouse=True)
def isolated_registry(monkeypatch):
    monkeypatch.setattr(policy_kinds, "_registered_classes", {})
    monkeypatch.delenv("HYBRIDRL_PLUGINS", raising=False)


def create_class(name="UserPolicy", **attributes):
    return type(name, (FilterPolicy,), {"kind": "user-policy"} | attributes)


def test_a_file_names_only_the_kind(tmp_path):
    policy_class = register_policy_kind(create_class())
    hybridrl.SavedPolicy(policy_class()).save(file := tmp_path / "policy.safetensors")
    assert type(hybridrl.load_policy(file).model) is policy_class
    assert b"user-policy" in file.read_bytes()
    assert b"UserPolicy" not in file.read_bytes()


def test_an_unregistered_kind_is_neither_saved_nor_loaded(tmp_path):
    policy = hybridrl.SavedPolicy(register_policy_kind(create_class())())
    policy.save(file := tmp_path / "policy.safetensors")
    policy_kinds._registered_classes.clear()
    message = r"Unknown policy kind 'user-policy'\. Import the module.*HYBRIDRL_PLUGINS"
    with pytest.raises(hybridrl.InputError, match=message):
        hybridrl.load_policy(file)
    with pytest.raises(hybridrl.InputError, match=message):
        policy.save(tmp_path / "other.safetensors")
    assert list(tmp_path.iterdir()) == [file]


def test_a_kind_that_is_a_module_name_is_not_imported(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "never_imported.py").write_text("class Policy: ...")
    with pytest.raises(hybridrl.InputError, match="Unknown policy kind"):
        policy_kinds.get_policy_class("never_imported:Policy")
    assert "never_imported" not in sys.modules


@pytest.mark.slow
def test_load_policy_imports_the_plugins_and_not_jax(tmp_path, monkeypatch):
    hybridrl.SavedPolicy(register_policy_kind(FilterPolicy)()).save(file := tmp_path / "policy.safetensors")
    monkeypatch.setenv("HYBRIDRL_PLUGINS", "filter_policy")
    code = "import hybridrl, sys; print(hybridrl.load_policy(sys.argv[1]).is_stateful, 'jax' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code, file], cwd=Path(__file__).parents[1])
    assert output.split() == [b"True", b"False"]


def test_only_a_class_of_the_same_name_replaces_a_kind():
    register_policy_kind(create_class())
    redefined_class = register_policy_kind(create_class())
    with pytest.raises(hybridrl.InputError, match="already registered by UserPolicy"):
        register_policy_kind(create_class("OtherPolicy"))
    assert policy_kinds.get_policy_class("user-policy") is redefined_class


@pytest.mark.parametrize(
    ("policy_class", "message"),
    [
        (FilterPolicy(), "must be a class"),
        (create_class(kind=None), "UserPolicy.kind must be lower-case"),
        (create_class(kind="module:Class"), "UserPolicy.kind must be lower-case"),
        (create_class(kind="actor"), "built-in"),
        (create_class(restore=None, create_state=None), "lacks these methods: restore, create_state"),
        (type("Empty", (), {"kind": "empty"}), r"lacks these methods: export, restore, choose\."),
    ],
)
def test_an_invalid_class_is_rejected(policy_class, message):
    with pytest.raises(hybridrl.InputError, match=message):
        register_policy_kind(policy_class)
