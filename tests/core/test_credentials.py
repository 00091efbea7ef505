"""Credentials are detected by name and by value, and ordinary arguments are not."""

import dataclasses
from pathlib import Path

import pytest

from hybridrl.core import credentials
from hybridrl.core.credentials import Omitted, redact, remove_credentials
from hybridrl.core.env_arguments import encode_arguments

KEY = "FAKE-KEY-12345"


@pytest.fixture(autouse=True)
def isolate_known_credentials(monkeypatch):
    monkeypatch.setattr(credentials, "_known_credentials", set())


@dataclasses.dataclass
class ClientConfig:
    host: str
    password: str | None


@pytest.mark.parametrize(
    "name",
    [
        *("api_key", "API_KEY", "apiKey", "apikey", "X-Api-Key", "openai_api_key", "api_keys", "api_key_2"),
        *("token", "hf_token", "accessToken", "authtoken", "refresh_token", "token_value", "api_token_b64"),
        *("password", "PGPASSWORD", "db_pass", "pwd", "passphrase", "password_prod", "secret", "secrets"),
        *("client_secret", "secret_key", "aws_secret_access_key", "aws_access_key_id", "private_key"),
        *("auth", "basic_auth", "Authorization", "auth_header", "credentials", "creds", "cookie", "dsn"),
        *("license_key", "connection_string"),
    ],
)
def test_a_credential_name_hides_any_value(name):
    assert remove_credentials({name: "swordfish"}) == {name: Omitted()}
    assert redact("rejected swordfish.") == "rejected <redacted>."


@pytest.mark.parametrize(
    "value",
    [
        f"https://user:{KEY}@sim.example/v1",
        f"https://{KEY}@sim.example",
        f"redis://:{KEY}@sim.example:6379",
        f"postgresql://user:a/b@{KEY}@sim.example/db",
        f"wss://sim.example/run?level=3&access_token={KEY}",
        f"https://sim.example/?key={KEY}",
        f"https://sim.example/?X-Amz-Signature={KEY}&a=1",
        f"host=sim.example user=me password={KEY} dbname=plant",
        f"Server=sim.example;Uid=me;Pwd={KEY};",
        f"user:{KEY}@tcp(sim.example:3306)/plant",
        f"Bearer {KEY}",
        f"Authorization: Basic {KEY}",
        f'{{"level": 1, "token": "{KEY}"}}',
        f"simulator --api-key {KEY}",
        f"-----BEGIN RSA PRIVATE KEY-----\n{KEY}\n-----END RSA PRIVATE KEY-----",
        f"Bearer {KEY}".encode(),
        Path(f"/mnt/share?token={KEY}"),
        {"remote": [{"Password": KEY}]},
        {"auth": ("user", KEY)},
        {"key": KEY},
        {"wandb_key": KEY},
        {f"https://user:{KEY}@sim.example": 1},
        [("X-Api-Key", KEY)],
        ["simulator", "--fast", "--token", KEY],
        {f"Bearer {KEY}"},
        ClientConfig("sim.example", KEY),
    ],
    ids=repr,
)
def test_a_credential_is_found_inside_a_value(value):
    cleaned = repr(remove_credentials({"option": value}))
    assert KEY not in cleaned
    assert "not stored" in cleaned
    assert KEY not in redact(f"cannot use {value!r}")


@pytest.mark.parametrize(
    "arguments",
    [
        *({"keyboard": "qwerty"}, {"n_keys": 3}, {"max_tokens": 512}, {"key_position": (1, 2)}),
        *({"key": "red"}, {"key": 42}, {"keys": ["w", "a"]}, {"obs_key": "robot0_eef_pos"}, {"monkey": "x"}),
        *({"obs_keys": ["robot0_eye_in_hand_image", "object-state"]}, {"camera_key": "camera1_rgb"}),
        *({"author": "me"}, {"tokenizer": "gpt2"}, {"pad_token": "<pad>"}, {"token_count": 4}),
        *({"secret_goal": (1, 1)}, {"use_auth": True}, {"api_key": None}, {"password": ""}, {"passes": 2}),
        *({"token_file": "/etc/Sim2/token"}, {"auth_type": "basic"}, {"compass": "north"}),
        *({"items": ["key", "door"]}, {"url": "https://sim.example:8080/v1?level=3&max_tokens=5"}),
        *({"url": "https://sim.example:8080/@scope/name"}, {"contact": "me@sim.example"}),
        *({"mission": "Basic training: take the key to the bearer of the ring"}, {"model": "org/name@v1"}),
        *({"config": ClientConfig("sim.example", None)}, {"desc": ["SFFF", "FHFG"]}),
    ],
    ids=repr,
)
def test_an_ordinary_argument_is_unchanged(arguments):
    assert remove_credentials(arguments) is arguments
    assert redact(repr(arguments)) == repr(arguments)


def test_a_placeholder_is_not_registered_as_a_credential():
    for arguments in (encode_arguments({"api_key": KEY}), {"api_key": repr(Omitted())}):
        assert remove_credentials(arguments) is arguments
    assert redact("omitted <credential, not stored>") == "omitted <credential, not stored>"


def test_siblings_of_a_nested_credential_are_kept():
    cleaned = remove_credentials({"server": {"port": 80, "token": KEY}})
    assert cleaned == {"server": {"port": 80, "token": Omitted()}}


def test_escaped_forms_of_a_registered_credential_are_redacted():
    remove_credentials({"password": "p@ss\\w0rd/x", "url": "https://me:s3cr%21t@sim.example"})
    assert redact("p%40ss%5Cw0rd%2Fx 'p@ss\\\\w0rd/x' s3cr!t") == "<redacted> '<redacted>' <redacted>"


def test_a_short_credential_is_redacted_only_as_a_whole_word():
    remove_credentials({"password": 123})
    assert redact("123 is wrong at step 1,123 of 51234") == "<redacted> is wrong at step 1,123 of 51234"


def test_redaction_is_idempotent_and_keeps_placeholders():
    once = redact(f"token={KEY} at https://me:{KEY}@sim.example. Pass --env-arg api_key=...")
    assert (
        once
        == redact(once)
        == "token=<redacted> at https://<redacted>@sim.example. Pass --env-arg api_key=..."
    )
